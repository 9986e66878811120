#include "graph/eager/steps.h"

#include <limits.h>

#include "graph/exec/cut.h"

// Steps that keep changing would each compile a long program, where their parts share short ones.
enum { HISTORY_LENGTH = 16, MOST_DISTINCT_STEPS = 6 };
// A step may be twice as long as the last, and this many nodes more.
enum { SPARE_NODES = 256 };

typedef struct {
  uint64_t signatures[HISTORY_LENGTH];
  int count;
} History;

typedef struct {
  int64_t sequence;
  CutReason reason;
  Scope scope;
} Boundary;

struct Steps {
  VECTOR(Boundary) postponed;
  Boundary end;  // of the step that has repeated; its sequence is 0 if there is none
  bool is_begun, is_updating, recomputes;
  atomic_bool defers_ops;
  int64_t first_sequence;  // of the forward pass, or 0
  int64_t op_count;        // since then, with those within compiled graphs
  int64_t last_length;     // in ops, of the last two passes; 0 if the next should not be postponed
  int64_t deadline;        // the sequence number at which to stop waiting

  uint64_t updated;  // a bit for each of the latest backward passes, the newest lowest: whether an update followed it
  int optimizer_count, last_optimizer_count;  // of the steps since the latest pass, and since the last that had any

  // The signatures hash the nodes of this backward pass, those before `end`, and those after it.
  uint64_t backward_signature, last_backward_signature, signature, later_signature;
  History backward_passes, launched;

  // A step needs no more memory than the device holds already and all of its results.
  int64_t result_bytes, need, proven_need;
};

Steps *steps_create(void) { return mem_zeroed(sizeof(Steps)); }

void steps_destroy(Steps *steps) {
  VECTOR_FREE(steps->postponed);
  free(steps);
}

void steps_forget(Device *device) {
  Steps *steps = device->steps;
  steps->backward_passes.count = steps->launched.count = 0;
  steps->last_length = steps->proven_need = steps->first_sequence = 0;
  steps->updated = steps->backward_signature = 0;
  steps->recomputes = false;
}

bool steps_defer_ops(const Device *device) { return atomic_load(&device->steps->defers_ops); }

static bool history_has(const History *history, uint64_t signature) {
  for (int i = 0; i < MIN(history->count, HISTORY_LENGTH); i++)
    if (history->signatures[i] == signature) return true;
  return false;
}

static void history_add(History *history, uint64_t signature) {
  if (history->count == 2 * HISTORY_LENGTH) history->count = HISTORY_LENGTH;
  history->signatures[history->count++ % HISTORY_LENGTH] = signature;
}

static int history_distinct(const History *history) {
  int distinct = 0;
  for (int i = 0; i < MIN(history->count, HISTORY_LENGTH); i++) {
    int first = 0;
    while (history->signatures[first] != history->signatures[i]) first++;
    distinct += first == i;
  }
  return distinct;
}

// Counting from 1 for the newest.
static uint64_t history_at(const History *history, int age) {
  return age <= history->count ? history->signatures[(history->count - age) % HISTORY_LENGTH] : 0;
}

// Whether the steps have few kinds, or have at least settled on this one.
static bool history_is_steady(const History *history, uint64_t signature) {
  if (history_at(history, 1) == signature && history_at(history, 2) == signature) return true;
  return history_distinct(history) <= MOST_DISTINCT_STEPS;
}

static uint64_t followed_by(uint64_t signature, uint64_t next) { return signature * 31 + next; }

void steps_note_node(const Scope *scope, const Plan *plan, int64_t result_bytes) {
  Steps *steps = scope->device->steps;
  if (scope->pass >= PASS_BACKWARD)
    steps->backward_signature = followed_by(steps->backward_signature, plan->structure.low);
  steps->recomputes |= scope->pass == PASS_RECOMPUTED;
  if (steps->is_begun) steps->later_signature = followed_by(steps->later_signature, plan->structure.low);
  if (!steps->first_sequence) return;
  steps->result_bytes += result_bytes;
  steps->op_count += plan->op_count;
}

// A model's weights are also written when it is made, which is before any backward pass.
void steps_note_weight_write(Device *device) { device->steps->updated |= device->steps->last_length > 0; }

static void cut_postponed(Steps *steps, int64_t limit, bool drops) {
  int kept = 0;
  for (int i = 0; i < steps->postponed.count; i++) {
    const Boundary *boundary = &steps->postponed.items[i];
    if (boundary->sequence > limit)
      steps->postponed.items[kept++] = *boundary;
    else if (!drops)
      cut_before(boundary->sequence, &boundary->scope, boundary->reason);
  }
  steps->postponed.count = kept;
}

static void postpone(int64_t sequence, const Scope *scope, CutReason reason) {
  VECTOR_PUSH(scope->device->steps->postponed, (Boundary){sequence, reason, *scope});
}

// The step that has repeated now takes in all nodes before the boundary.
static void extend(int64_t boundary, const Scope *scope, CutReason reason) {
  Steps *steps = scope->device->steps;
  postpone(boundary, scope, reason);
  steps->end = steps->postponed.items[steps->postponed.count - 1];
  steps->signature = followed_by(steps->signature, steps->later_signature);
  steps->later_signature = 0;
}

static void cut_repeated(Steps *steps) {
  const Boundary *end = &steps->end;
  if (!end->sequence) return;
  history_add(&steps->launched, steps->signature);
  bool is_whole =
      history_is_steady(&steps->launched, steps->signature) && cut_step(end->sequence, &end->scope, end->reason);
  cut_postponed(steps, end->sequence, is_whole);
  steps->end.sequence = 0;
  steps->signature = 0;
}

static void go_idle(Steps *steps) {
  cut_repeated(steps);
  cut_postponed(steps, INT64_MAX, false);
  steps->is_begun = false;
  steps->later_signature = 0;
  atomic_store(&steps->defers_ops, false);
}

// Without an optimizer, what has followed the backward pass is the update.
static void end_before(int64_t boundary, const Scope *scope, CutReason reason) {
  Steps *steps = scope->device->steps;
  if (steps->end.sequence && boundary > steps->end.sequence && (steps->updated & 1)) extend(boundary, scope, reason);
  go_idle(steps);
}

void steps_flush(const Scope *scope, CutReason reason) {
  if (scope->device->steps->is_begun) end_before(scope->device->next_sequence, scope, reason);
}

void steps_cut_before(int64_t boundary, const Scope *scope, CutReason reason) {
  if (scope->device->steps->is_begun)
    postpone(boundary, scope, reason);
  else
    cut_before(boundary, scope, reason);
}

static void set_deadline(Steps *steps, int64_t now) { steps->deadline = now + 2 * steps->last_length + SPARE_NODES; }

// Where ranks must cut alike, no rank's own history may decide.
static void begin(const Scope *scope, int64_t first_sequence) {
  Steps *steps = scope->device->steps;
  if (!steps->first_sequence) {
    steps->first_sequence = first_sequence;
    steps->op_count = steps->result_bytes = 0;
  }
  if (steps->is_begun || !steps->last_length || !steps->updated) return;
  if (scope->is_spmd || scope->mode == MODE_DEBUG) return;
  steps->is_begun = true;
  steps->is_updating = false;
  set_deadline(steps, first_sequence);
}

bool steps_end_op(const Scope *scope, int64_t first_sequence) {
  const Device *device = scope->device;
  Steps *steps = device->steps;
  bool is_late = steps->is_begun && !steps->is_updating && device->next_sequence > steps->deadline;
  bool is_too_long = steps->is_begun && device->stats.pending_ops >= MOST_PENDING_NODES;
  bool is_next = steps->end.sequence && scope->pass == PASS_FORWARD && !steps->is_updating;
  if (is_late || is_too_long) {
    steps->last_length = steps->first_sequence = 0;
    go_idle(steps);
  } else if (is_next) {
    end_before(first_sequence, scope, CUT_BACKWARD);
  }
  if (scope->pass != PASS_NONE && scope->mode == MODE_FUSE) begin(scope, first_sequence);
  return is_late || is_too_long || is_next;
}

bool steps_begin_graph(const Scope *scope, GraphRole role) {
  Steps *steps = scope->device->steps;
  if (role == GRAPH_ALONE || scope->is_spmd || scope->mode == MODE_DEBUG) return false;
  if (role == GRAPH_BEGINS_STEP) {
    if (steps->end.sequence) steps_flush(scope, CUT_RECORDING);
    begin(scope, scope->device->next_sequence);
    atomic_store(&steps->defers_ops, steps->is_begun);
  } else if (scope->device->next_sequence > steps->deadline) {
    return false;
  }
  if (!steps->is_begun) return false;
  postpone(scope->device->next_sequence, scope, CUT_RECORDING);
  return true;
}

bool steps_end_graph(const Scope *scope, GraphRole role) {
  Steps *steps = scope->device->steps;
  if (role == GRAPH_ALONE || scope->is_spmd) return false;
  // PyTorch runs no hook for a compiled optimizer, so a graph that writes weights after a backward pass stands for one.
  if (scope->pass == PASS_NONE && role == GRAPH_JOINS_STEP && (steps->updated & 1) && !steps->first_sequence &&
      !steps->is_updating)
    return steps_end_update(scope);
  if (steps->is_begun) postpone(scope->device->next_sequence, scope, CUT_RECORDING);
  return steps->is_begun;
}

// An optimizer counts its steps on the host, so a step that may run out of memory must do so before its update.
static bool is_sure_of_room(const Device *device) {
  const Steps *steps = device->steps;
  int64_t limit = device->settings.memory_limit;
  return steps->need <= limit || steps->need <= steps->proven_need + limit / 100;
}

bool steps_end_backward(const Scope *scope) {
  const Device *device = scope->device;
  Steps *steps = device->steps;
  // This may be a second backward pass through one forward pass.
  cut_repeated(steps);
  if (steps->optimizer_count) steps->last_optimizer_count = steps->optimizer_count;
  steps->optimizer_count = 0;
  steps->updated <<= 1;
  steps->last_backward_signature = followed_by(steps->backward_signature, (uintptr_t)scope->options);
  steps->need = device->stats.bytes.current + (steps->first_sequence ? steps->result_bytes : 0);
  // In one program with the forward pass, XLA would keep the activations rather than compute them again.
  bool repeats = history_has(&steps->backward_passes, steps->last_backward_signature) &&
                 history_is_steady(&steps->backward_passes, steps->last_backward_signature) && !steps->recomputes;
  bool is_short = device->next_sequence - steps->first_sequence < MOST_PENDING_NODES;
  // A pass in Strict is not measured.
  if (steps->first_sequence) steps->last_length = is_short && !steps->recomputes ? steps->op_count : 0;
  steps->backward_signature = steps->first_sequence = 0;
  steps->recomputes = steps->is_updating = false;
  if (!steps->is_begun || !repeats || scope->is_spmd || !is_sure_of_room(device)) {
    go_idle(steps);
    return false;
  }
  history_add(&steps->backward_passes, steps->last_backward_signature);
  // A bad index must be raised even if the loss that it went into is dropped before the cut.
  for (Node *node = device->oldest_node; node; node = node->newer)
    if (node->plan->has_checks) node_make_required(node);
  extend(device->next_sequence, scope, CUT_BACKWARD);
  set_deadline(steps, device->next_sequence);
  return true;
}

bool steps_end_inner_backward(const Scope *scope) {
  Steps *steps = scope->device->steps;
  steps->recomputes = false;
  if (steps->is_begun) postpone(scope->device->next_sequence, scope, CUT_BACKWARD);
  return steps->is_begun;
}

void steps_note_success(Device *device) {
  Steps *steps = device->steps;
  history_add(&steps->backward_passes, steps->last_backward_signature);
  steps->proven_need = MAX(steps->proven_need, steps->need);
}

void steps_begin_update(const Scope *scope, bool is_first) {
  Steps *steps = scope->device->steps;
  if (is_first) {
    go_idle(steps);
    // What other models have done says nothing of this one.
    uint64_t latest = history_at(&steps->backward_passes, 1);
    steps->backward_passes = (History){{latest}, 1};
    steps->launched.count = 0;
  }
  steps->is_updating = true;
}

bool steps_end_update(const Scope *scope) {
  Steps *steps = scope->device->steps;
  steps->is_updating = false;
  steps->updated |= 1;
  steps->optimizer_count += steps->optimizer_count < INT_MAX;
  if (!steps->end.sequence || scope->is_spmd) return false;
  extend(scope->device->next_sequence, scope, CUT_OPTIMIZER);
  set_deadline(steps, scope->device->next_sequence);
  // A model may have several optimizers.
  if (steps->optimizer_count >= steps->last_optimizer_count) go_idle(steps);
  return true;
}
