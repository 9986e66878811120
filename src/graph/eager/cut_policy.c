#include "graph/eager/cut_policy.h"

#include "graph/eager/repeats.h"
#include "graph/eager/steps.h"
#include "graph/exec/cut.h"
#include "graph/exec/synchronize.h"
#include "graph/exec/wait.h"
#include "pjrt/check.h"

enum { MOST_PENDING_UPLOAD_BYTES = 128 << 20 };
// An op with more nodes is one on a list of tensors.
enum { MOST_NODES_OF_PLAIN_OP = 4 };

struct CutPolicy {
  Repeats repeats;
  // These describe the op that is being recorded, which may take several nodes.
  uint64_t signature;
  int64_t first_sequence;
  bool has_nodes;
  // These count from when the pending nodes were last all cut.
  int64_t result_bytes, upload_bytes;
};

CutPolicy *cut_policy_create(void) { return mem_zeroed(sizeof(CutPolicy)); }

void cut_policy_note_node(const Scope *scope, const Plan *plan, int64_t result_bytes) {
  Device *device = scope->device;
  CutPolicy *policy = device->cut_policy;
  steps_note_node(scope, plan, result_bytes);
  if (!policy->has_nodes) {
    policy->first_sequence = device->next_sequence - 1;
    policy->signature = 0;
    policy->has_nodes = true;
    if (device->stats.pending_ops == 1) policy->result_bytes = policy->upload_bytes = 0;
  }
  policy->signature = policy->signature * 31 + plan->structure.low;
  policy->result_bytes += result_bytes;
}

void cut_policy_note_upload(Device *device, int64_t bytes) { device->cut_policy->upload_bytes += bytes; }

// A repeated block that awaits its cut keeps its own program, whatever else forces a cut.
static void end_repeats(const Scope *scope) {
  int64_t boundary = repeats_reset(&scope->device->cut_policy->repeats);
  if (boundary) steps_cut_before(boundary, scope, CUT_REPEAT);
}

void cut_everything(const Scope *scope, CutReason reason) {
  end_repeats(scope);
  steps_flush(scope, reason);
  cut_before(INT64_MAX, scope, reason);
}

void cut_policy_begin_graph(const Scope *scope, GraphRole role) {
  end_repeats(scope);
  if (!steps_begin_graph(scope, role)) cut_everything(scope, CUT_RECORDING);
}

void cut_policy_end_graph(const Scope *scope, GraphRole role) {
  if (!steps_end_graph(scope, role)) cut_everything(scope, CUT_RECORDING);
}

bool cut_policy_end_backward(const Scope *scope, bool creates_graph) {
  end_repeats(scope);
  bool was_deferring = cut_policy_defers(scope);
  if (creates_graph ? steps_end_inner_backward(scope) : steps_end_backward(scope)) return true;
  if (was_deferring) cut_everything(scope, CUT_BACKWARD);
  return false;
}

void cut_policy_end_update(const Scope *scope) {
  end_repeats(scope);
  if (!steps_end_update(scope)) cut_everything(scope, CUT_OPTIMIZER);
}

bool cut_policy_defers(const Scope *scope) {
  return scope->mode == MODE_FUSE || (scope->mode == MODE_STRICT && steps_defer_ops(scope->device));
}

Value *cut_what_is_needed(const Scope *scope, Value *value, CutReason reason) {
  if (!value->node) return value;
  scope->device->cut_policy->has_nodes = false;
  end_repeats(scope);
  steps_flush(scope, reason);
  if (!value->node) return value;
  Value *launched = cut_for(value, scope, reason);
  value_release(value);
  return launched;
}

static void cut_repeats(const Scope *scope) {
  CutPolicy *policy = scope->device->cut_policy;
  int64_t boundaries[REPEATS_MOST_CUTS];
  int count = repeats_add(&policy->repeats, policy->signature, policy->first_sequence, boundaries);
  for (int i = 0; i < count; i++) steps_cut_before(boundaries[i], scope, CUT_REPEAT);
  if (count) policy->result_bytes = 0;
}

static void cut_if_too_much(const Scope *scope) {
  const Device *device = scope->device;
  CutPolicy *policy = device->cut_policy;
  if (device->stats.pending_ops >= MOST_PENDING_NODES) {
    cut_everything(scope, CUT_TOO_MANY_OPS);
  } else if (policy->upload_bytes >= MOST_PENDING_UPLOAD_BYTES) {
    cut_everything(scope, CUT_TOO_MANY_BYTES);
  } else if (policy->result_bytes >= device->settings.memory_limit / 2) {
    end_repeats(scope);
    steps_cut_before(device->next_sequence, scope, CUT_TOO_MANY_BYTES);
    policy->result_bytes = 0;
  }
}

Error *launch_cuts(const Scope *scope, int64_t queued_before) {
  Device *device = scope->device;
  if (scope->mode == MODE_DEBUG) return synchronize_queue(device);
  if (queue_count(device) == queued_before) return NULL;
  // A refusal by a check target's compiler belongs to the line that caused it, so it is worth the wait.
  TRY(check_is_enabled() ? wait_for_empty_queue(device) : wait_for_backpressure(device));
  return failure_take(device, queued_before, INT64_MAX);
}

Error *cut_policy_end_op(const Scope *scope) {
  CutPolicy *policy = scope->device->cut_policy;
  int64_t queued_before = queue_count(scope->device);
  if (policy->has_nodes && !scope->gathers && steps_end_op(scope, policy->first_sequence))
    policy->result_bytes = policy->upload_bytes = 0;
  if (!cut_policy_defers(scope) && !scope->gathers) {
    cut_everything(scope, scope->mode == MODE_DEBUG ? CUT_DEBUG : CUT_EACH_OP);
  } else if (policy->has_nodes) {
    if (scope->device->next_sequence - policy->first_sequence > MOST_NODES_OF_PLAIN_OP && !scope->gathers)
      cut_note_list_op(scope->device, policy->first_sequence);
    if (!scope->gathers && !scope->is_spmd) cut_repeats(scope);
    cut_if_too_much(scope);
  }
  policy->has_nodes = false;
  return launch_cuts(scope, queued_before);
}
