// device.h: all the state of the graph's layers, in one struct. api/lifecycle.h makes and discards one.
//
// The lock guards everything here that is not atomic or fixed. The functions in capture/ and api/ take it. Those in the
// folders below need it, unless their header says otherwise. Nothing waits while holding it.
//
// The state of a higher layer is an incomplete type here, so that a lower layer cannot reach into it. What is not here
// belongs to the process: the plugin's client, and the compiled executables, which any device may share.
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/recycler.h"
#include "graph/core/scope.h"
#include "graph/core/settings.h"
#include "graph/core/stats.h"
#include "graph/shapes/size_policy.h"
#include "lowering/memo.h"

struct Device {
  // These are fixed, but for the wait hook, which is taken away when the process exits.
  DeviceSettings settings;
  int earlier_forks;

  pthread_mutex_t lock;
  // Plugins signal from their own threads, and sometimes from inside a call of ours, so signals have their own mutex.
  pthread_mutex_t signal_mutex;
  pthread_cond_t signalled;
  atomic_uint signal_count, waiter_count;
  atomic_int expected_callbacks;  // from the plugin, which the device must outlive
  int transfers;                  // threads that are using a buffer without the lock

  bool is_exiting;     // nothing more may be compiled
  bool is_closed;      // the client is gone
  const Error *stuck;  // why the device is running a program that may never end, or NULL

  // See memory.h.
  GraphStats stats;
  int64_t reserved_peak, plugin_peak_at_reset;

  // See value.h.
  Recycler recycler;
  struct Node *oldest_node, *newest_node;  // the pending ones that belong to no recorder
  struct Value *last_with_buffer;
  struct Undo *dead_undos;
  int64_t next_sequence, undo_count;
  int64_t last_mark;  // each walk over values, nodes or storages marks them with a number of its own
  _Atomic int64_t last_recorder;

  // See storage.h.
  Storage *storages, *storage_cursor;
  uintptr_t next_address;
  _Atomic(Storage *) destroyed_storages;

  // See failure.h.
  struct Failure *noted_failure;
  int64_t noted_launch, reporting_thread;
  bool must_recover;  // a failure has been raised, and its writes have not been taken back

  PlanMemo plans;
  SizePolicy *size_policy;

  struct Groups *groups;
  struct CollectiveLaunches *collective_launches;
  struct ProgramCache *programs;
  struct LaunchQueue *queue;
  struct Statuses *statuses;
  struct AsyncTransfers *async_transfers;
  struct CutScratch *cut_scratch;
  struct CutPolicy *cut_policy;
  struct Steps *steps;
  struct JoinHistory *joins;

  // Recording an op reuses these, so that it allocates nothing.
  VECTOR(Backing) backings;
  VECTOR(struct Value *) inputs;
};

static inline int64_t device_current_thread(const Device *device) {
  return device->settings.current_thread ? device->settings.current_thread() : 0;
}
