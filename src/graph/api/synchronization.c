#include "graph/api/synchronization.h"

#include "graph/eager/cut_policy.h"
#include "graph/eager/steps.h"
#include "graph/exec/async_transfers.h"
#include "graph/exec/enter.h"
#include "graph/exec/runner.h"
#include "graph/exec/synchronize.h"
#include "graph/exec/wait.h"

Error *graph_flush(const Scope *scope, CutReason reason) {
  if (scope->recorder && reason != CUT_SYNCHRONIZE) return NULL;
  Device *device = scope->device;
  TRY(device_enter(device));
  int64_t queued_before = queue_count(device);
  // A model that is compiled block by block takes many graphs to one step.
  if (reason != CUT_RECORDING && reason != CUT_COLLECTIVE) size_policy_note_step(device->size_policy);
  cut_everything(scope, reason);
  Error *error = launch_cuts(scope, queued_before);
  device_unlock(device);
  return error;
}

Error *graph_await_launches(const Scope *scope) {
  if (scope->recorder) return NULL;
  Device *device = scope->device;
  TRY(device_enter(device));
  int64_t queued_before = queue_count(device);
  steps_flush(scope, CUT_OPTIMIZER);
  Error *error = launch_cuts(scope, queued_before);
  if (!error) error = wait_for_queued_compiles(device);
  if (!error) error = failure_take(device, 0, INT64_MAX);
  device_unlock(device);
  return error;
}

Error *graph_synchronize(const Scope *scope) {
  if (scope->recorder && scope->recorder->borrower)
    return error_create(ERR_NEEDS_DATA, "there is nothing to wait for, since nothing runs; synchronize after a replay");
  Device *device = scope->device;
  TRY(device_enter(device));
  size_policy_note_step(device->size_policy);
  cut_everything(scope, CUT_SYNCHRONIZE);
  Error *error = synchronize_queue(device);
  device_unlock(device);
  return error;
}

Error *graph_query(const Scope *scope, bool *is_idle) {
  Device *device = scope->device;
  TRY(graph_flush(scope, CUT_SYNCHRONIZE));
  TRY(device_enter(device));
  *is_idle = queue_is_idle(device);
  Error *error = *is_idle ? async_take_failure(device, device->queue->added.transfers) : NULL;
  device_unlock(device);
  return error;
}

Error *graph_record_marker(const Scope *scope, Marker **out) {
  Device *device = scope->device;
  TRY(graph_flush(scope, CUT_SYNCHRONIZE));
  TRY(device_enter(device));
  *out = queue_add_marker(device, false);
  queue_run_ahead(device);
  device_unlock(device);
  return NULL;
}

Error *graph_query_marker(const Marker *marker, bool *is_reached) {
  Device *device = marker_device(marker);
  int64_t transfers = marker_position(marker).transfers;
  *is_reached = marker_is_reached(marker);
  if (!*is_reached || !transfers) return NULL;
  TRY(device_enter(device));
  Error *error = async_take_failure(device, transfers);
  device_unlock(device);
  return error;
}

Error *graph_wait_for_marker(Marker *marker) {
  Device *device = marker_device(marker);
  TRY(device_enter(device));
  // Another thread may record the event again, which releases this marker.
  marker_retain(marker);
  Error *error = wait_for_marker(marker);
  if (!error) error = raise_errors_up_to(device, marker_position(marker));
  marker_release(marker);
  device_unlock(device);
  return error;
}
