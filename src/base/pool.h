// pool.h: threads for long jobs, started only as work arrives.
//
// Callable from any thread but the pool's own. Urgent tasks start first. The others never take the last free thread,
// so that an urgent task waits only for other urgent ones. The threads leave signals to the rest of the process.
#pragma once

#include <stdbool.h>

typedef struct Pool Pool;

// Embedded in its owner, which keeps it alive until run is called.
typedef struct PoolTask {
  // Called exactly once. A cancelled task only has to report that it will not be done.
  void (*run)(struct PoolTask *task, bool cancelled);
  struct PoolTask *next;
} PoolTask;

// One thread for each processor that the process may use, within limits that suit a compiler.
int pool_default_size(void);

// max_threads is at least 2.
Pool *pool_create(int max_threads);
void pool_submit(Pool *pool, PoolTask *task, bool urgent);
// Makes a task urgent if it is still queued.
void pool_expedite(Pool *pool, PoolTask *task);
// Cancels the queued tasks, waits for the running ones and ends the threads. The pool may be used again.
void pool_drain(Pool *pool);
void pool_destroy(Pool *pool);
