#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "base/memory.h"

// XLA's passes recurse along a program's longest chain. Pages that are never touched cost nothing.
enum { STACK_BYTES = 256 << 20, LARGEST_DEFAULT_SIZE = 16 };

typedef struct {
  PoolTask *first, *last;
  int count;
} Queue;

struct Pool {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  Queue urgent, background;
  VECTOR(pthread_t) threads;
  int max_threads;
  int running, running_background;
  bool draining;
};

static void queue_push(Queue *queue, PoolTask *task) {
  task->next = NULL;
  *(queue->last ? &queue->last->next : &queue->first) = task;
  queue->last = task;
  queue->count++;
}

static bool queue_remove(Queue *queue, PoolTask *task) {
  PoolTask *before = NULL;
  for (PoolTask *at = queue->first; at != task; before = at, at = at->next)
    if (!at) return false;
  *(before ? &before->next : &queue->first) = task->next;
  if (queue->last == task) queue->last = before;
  queue->count--;
  return true;
}

static PoolTask *queue_pop(Queue *queue) {
  PoolTask *task = queue->first;
  if (task) queue_remove(queue, task);
  return task;
}

static void *serve(void *context) {
  Pool *pool = context;
  pthread_setname_np(pthread_self(), "systolic-pool");
  pthread_mutex_lock(&pool->mutex);
  while (!pool->draining) {
    PoolTask *task = queue_pop(&pool->urgent);
    bool background = !task;
    if (background && pool->running_background < pool->max_threads - 1) task = queue_pop(&pool->background);
    if (!task) {
      pthread_cond_wait(&pool->changed, &pool->mutex);
      continue;
    }
    pool->running++;
    pool->running_background += background;
    pthread_mutex_unlock(&pool->mutex);
    task->run(task, false);
    pthread_mutex_lock(&pool->mutex);
    pool->running--;
    pool->running_background -= background;
  }
  pthread_mutex_unlock(&pool->mutex);
  return NULL;
}

static void add_thread(Pool *pool) {
  // A thread inherits its creator's mask. Faults stay unblocked, so that crash handlers still report them.
  static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int i = 0; i < COUNT_OF(faults); i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_t thread;
  // A limit on address space may refuse the large stack.
  if (pthread_create(&thread, &attributes, serve, pool) == 0 || pthread_create(&thread, NULL, serve, pool) == 0)
    VECTOR_PUSH(pool->threads, thread);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int pool_default_size(void) {
  cpu_set_t allowed;
  int processors = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : LARGEST_DEFAULT_SIZE;
  return MAX(2, MIN(processors, LARGEST_DEFAULT_SIZE));
}

Pool *pool_create(int max_threads) {
  Pool *pool = mem_zeroed(sizeof *pool);
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->changed, NULL);
  pool->max_threads = max_threads;
  return pool;
}

void pool_submit(Pool *pool, PoolTask *task, bool urgent) {
  pthread_mutex_lock(&pool->mutex);
  int wanted = pool->running + pool->urgent.count + pool->background.count + 1;
  if (!pool->draining && pool->threads.count < MIN(wanted, pool->max_threads)) add_thread(pool);
  bool accepted = !pool->draining && pool->threads.count > 0;
  if (accepted) queue_push(urgent ? &pool->urgent : &pool->background, task);
  pthread_cond_signal(&pool->changed);
  pthread_mutex_unlock(&pool->mutex);
  if (!accepted) task->run(task, true);
}

void pool_expedite(Pool *pool, PoolTask *task) {
  pthread_mutex_lock(&pool->mutex);
  if (queue_remove(&pool->background, task)) queue_push(&pool->urgent, task);
  pthread_cond_signal(&pool->changed);
  pthread_mutex_unlock(&pool->mutex);
}

void pool_drain(Pool *pool) {
  pthread_mutex_lock(&pool->mutex);
  bool already_draining = pool->draining;
  pool->draining = true;
  Queue queued[] = {pool->urgent, pool->background};
  pool->urgent = pool->background = (Queue){0};
  pthread_cond_broadcast(&pool->changed);
  pthread_mutex_unlock(&pool->mutex);
  if (already_draining) return;

  for (int i = 0; i < COUNT_OF(queued); i++)
    for (PoolTask *task; (task = queue_pop(&queued[i]));) task->run(task, true);
  for (int i = 0; i < pool->threads.count; i++) pthread_join(pool->threads.items[i], NULL);

  pthread_mutex_lock(&pool->mutex);
  VECTOR_FREE(pool->threads);
  pool->draining = false;
  pthread_mutex_unlock(&pool->mutex);
}

void pool_destroy(Pool *pool) {
  pool_drain(pool);
  pthread_cond_destroy(&pool->changed);
  pthread_mutex_destroy(&pool->mutex);
  free(pool);
}
