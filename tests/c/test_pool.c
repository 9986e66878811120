// The thread pool's ordering, limits and signals.
#include <signal.h>
#include <stdatomic.h>

#include "base/pool.h"
#include "check.h"
#include "support.h"

typedef struct {
  PoolTask task;
  atomic_bool held;  // keeps it running
  atomic_int started_as, cancellations;
} Job;

static atomic_int starts;

static void run_job(PoolTask *task, bool cancelled) {
  Job *job = (Job *)task;
  if (cancelled) {
    job->cancellations++;
    return;
  }
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  CHECK(sigismember(&blocked, SIGINT) && !sigismember(&blocked, SIGSEGV));
  job->started_as = ++starts;
  CHECK_EVENTUALLY(!job->held);
}

static void submit(Pool *pool, Job *job, bool urgent) {
  job->task.run = run_job;
  pool_submit(pool, &job->task, urgent);
}

static void test_urgent_tasks_go_first_and_keep_a_thread(Pool *pool) {
  static Job slow = {.held = true}, gate = {.held = true}, background, expedited, urgent;
  submit(pool, &slow, false);
  submit(pool, &background, false);
  submit(pool, &expedited, false);
  CHECK_EVENTUALLY(slow.started_as);
  submit(pool, &gate, true);
  CHECK_EVENTUALLY(gate.started_as);
  submit(pool, &urgent, true);
  pool_expedite(pool, &expedited.task);
  pool_expedite(pool, &slow.task);
  gate.held = false;
  CHECK_EVENTUALLY(expedited.started_as);
  CHECK(urgent.started_as == 3 && expedited.started_as == 4 && !background.started_as);
  slow.held = false;
  CHECK_EVENTUALLY(background.started_as == 5);
}

static Job blocker = {.held = true};

static void release_blocker(PoolTask *task, bool cancelled) {
  run_job(task, cancelled);
  blocker.held = false;
}

static void test_draining_cancels_only_queued_tasks(Pool *pool) {
  static Job queued = {.task.run = release_blocker}, later;
  submit(pool, &blocker, false);
  CHECK_EVENTUALLY(blocker.started_as);
  pool_submit(pool, &queued.task, false);
  pool_drain(pool);
  CHECK(!blocker.cancellations && queued.cancellations == 1 && !queued.started_as);
  submit(pool, &later, true);
  CHECK_EVENTUALLY(later.started_as);
}

int main(void) {
  Pool *pool = pool_create(2);
  test_urgent_tasks_go_first_and_keep_a_thread(pool);
  test_draining_cancels_only_queued_tasks(pool);
  pool_destroy(pool);
}
