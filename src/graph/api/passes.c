#include "graph/api/passes.h"

#include "graph/eager/cut_policy.h"
#include "graph/eager/steps.h"
#include "graph/exec/enter.h"
#include "graph/exec/queue.h"
#include "graph/exec/wait.h"

static Error *launch_and_leave(const Scope *scope, int64_t queued_before) {
  Error *error = launch_cuts(scope, queued_before);
  device_unlock(scope->device);
  return error;
}

static Error *mark_compiled(const Scope *scope, GraphRole role, void (*mark)(const Scope *, GraphRole)) {
  if (scope->recorder || scope->gathers) return NULL;
  TRY(device_enter(scope->device));
  int64_t queued_before = queue_count(scope->device);
  mark(scope, role);
  return launch_and_leave(scope, queued_before);
}

Error *graph_begin_compiled(const Scope *scope, GraphRole role) {
  return mark_compiled(scope, role, cut_policy_begin_graph);
}

Error *graph_end_compiled(const Scope *scope, GraphRole role) {
  return mark_compiled(scope, role, cut_policy_end_graph);
}

static Error *end_backward(const Scope *scope, bool creates_graph) {
  Device *device = scope->device;
  // The memory in use must not depend on the compiler's speed, since it may decide the cut.
  TRY(wait_for_queued_compiles(device));
  int64_t queued_before = queue_count(device);
  if (scope->mode == MODE_FUSE) size_policy_note_step(device->size_policy);
  bool goes_on = cut_policy_end_backward(scope, creates_graph);
  if (scope->mode != MODE_DEBUG) TRY(launch_cuts(scope, queued_before));
  TRY(wait_for_queued_compiles(device));
  TRY(failure_take(device, 0, INT64_MAX));
  if (!goes_on && !creates_graph) steps_note_success(device);
  return NULL;
}

Error *graph_end_backward(const Scope *scope, bool creates_graph) {
  TRY(device_enter(scope->device));
  Error *error = end_backward(scope, creates_graph);
  device_unlock(scope->device);
  return error;
}

Error *graph_begin_update(const Scope *scope, bool is_first) {
  if (scope->recorder) return NULL;
  TRY(device_enter(scope->device));
  int64_t queued_before = queue_count(scope->device);
  steps_begin_update(scope, is_first);
  return launch_and_leave(scope, queued_before);
}

Error *graph_end_update(const Scope *scope) {
  if (scope->recorder) return NULL;
  TRY(device_enter(scope->device));
  int64_t queued_before = queue_count(scope->device);
  size_policy_note_step(scope->device->size_policy);
  cut_policy_end_update(scope);
  return launch_and_leave(scope, queued_before);
}
