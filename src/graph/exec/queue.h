// queue.h: the launches that have been cut, in order, until the device has finished them. All streams share it.
//
// This file only keeps the lists, and never releases the lock. cut.h adds to them, and runner.h starts what is ready.
#pragma once

#include <semaphore.h>

#include "base/pool.h"
#include "graph/exec/launch.h"

// How often work that the device has no room for looks whether the work before it has ended.
enum { ROOM_POLL_MICROSECONDS = 200 };

typedef struct {
  Launch *oldest, *newest;
  int count;
} LaunchList;

void launch_list_push(LaunchList *list, Launch *launch);
Launch *launch_list_pop(LaunchList *list);
// Marks the launches that read a value whose shape is no longer the one that they were cut for.
void launch_list_note_changed_input(const LaunchList *list, const Value *value);

typedef struct LaunchQueue {
  PoolTask task;  // for the launch thread; it comes first, so that the task is its queue
  Pool *launch_thread;
  Device *device;

  LaunchList waiting, in_flight;
  const Launch *starting;       // between those two lists
  LaunchList behind_transfers;  // markers that have left the queue
  bool is_running;              // some thread is starting launches
  bool is_offered;              // the task has been submitted, and has not begun
  bool is_behind;               // a launch has been left to another thread since the queue was last empty
  int64_t promised_bytes;       // the most that the launches which have not started may add
  int64_t uploaded_bytes;       // since the queue was last empty

  // Launches and non-blocking transfers are each numbered from 1.
  QueuePosition added;
  int64_t finished_transfers;  // all up to this one have finished, and later ones may have too
  // The transfers' thread waits on this. The plugin posts it from inside calls of ours too, so it must need no lock.
  sem_t transfer_wakeups;
} LaunchQueue;

LaunchQueue *queue_create(Device *device);
// It must be idle.
void queue_destroy(LaunchQueue *queue);

// How many launches have ever been queued.
static inline int64_t queue_count(const Device *device) { return device->queue->added.launches; }

// Takes the nodes. If the launch fails and there is a cause, that is its failure.
MUST_USE Error *queue_add(Device *device, const BoundProgram *bound, const Subgraph *subgraph, const NodeVector *nodes,
                          Value *const *outputs, Failure *cause);
// For a cut that has no program.
void queue_add_failure(Device *device, Failure *failure);
// The caller releases it. It is reached after all work so far, and if asked after that work's status words too.
Marker *queue_add_marker(Device *device, bool reads_statuses);

// Destroys the launches that the device has finished, and notes their failures. The next three do that first.
void queue_retire_finished(Device *device);
// Whether the device has finished every launch and every transfer.
bool queue_is_idle(Device *device);
// Whether it has finished the launches up to that count.
bool queue_has_finished(Device *device, int64_t count);
// Raises what a transfer failed with, or else the failure of a launch in the same words, which also names the ops.
MUST_USE Error *queue_report(Device *device, Failure *failure);
// The noted failure, if it is this error with the names of its ops added.
Failure *queue_noted_as(const Device *device, const Error *error);

// Whether every launch has started.
bool queue_is_empty(const LaunchQueue *queue);
// Whether the next launch is waiting for its program.
bool queue_is_compiling(const LaunchQueue *queue);
// Whether a transfer that came before the launch has yet to finish.
bool queue_follows_transfers(const LaunchQueue *queue, const Launch *launch);
// Whether the launch cannot start until such a transfer has gone further.
bool queue_awaits_transfers(const LaunchQueue *queue, const Launch *launch);
