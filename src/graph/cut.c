#include "graph/cut.h"

#include "base/map.h"
#include "graph/events.h"
#include "graph/meeting.h"
#include "graph/programs.h"
#include "graph/queue.h"
#include "graph/state.h"
#include "pjrt/check.h"

enum { QUICK_START_OPS = 128, QUICK_START_OPS_PER_PROGRAM = 12 };

// Scratch, under the lock.
static NodeVector nodes;
static ValueVector outputs;
static Subgraph subgraph;

// A result is an output if anything outside the cut still refers to it.
static void choose_outputs(const NodeVector *cut) {
  outputs.count = 0;
  for (int n = 0; n < cut->count; n++) {
    const Node *node = cut->items[n];
    for (int i = 0; i < node->plan->result_count; i++) {
      Value *result = node->results[i];
      if (!result || result->references == result->uses) continue;
      subgraph_add_output(&subgraph, result);
      VECTOR_PUSH(outputs, result);
    }
  }
}

static Failure *failure_among_inputs(void) {
  for (int i = 0; i < subgraph.inputs.count; i++)
    if (subgraph.inputs.items[i]->failure) return subgraph.inputs.items[i]->failure;
  return NULL;
}

// Whether compiling each distinct op would be much quicker than compiling them all together.
static bool is_worth_bypassing(const Subgraph *whole) {
  if (whole->block.plans.count < QUICK_START_OPS) return false;
  Map distinct = {0};
  for (int i = 0; i < whole->block.plans.count; i++) {
    Fingerprint key = {0};
    hash_word(&key, (uintptr_t)whole->block.plans.items[i]);
    map_put(&distinct, key, whole->block.plans.items[i]);
  }
  bool is_worth_it = distinct.count * QUICK_START_OPS_PER_PROGRAM <= (size_t)whole->block.plans.count;
  map_destroy(&distinct, NULL);
  return is_worth_it;
}

// Takes the failure.
static void fail(Failure *failure) {
  meetings_forfeit(&subgraph.block, failure->error);
  queue_add_failure(failure, outputs.count, outputs.items);
}

// Returns false, having launched nothing, if the subgraph's nodes should run one by one instead.
static bool launch(const Request *request) {
  Instance instance = {0};
  Failure *failure = failure_among_inputs();
  Error *error = failure ? NULL : programs_find(&subgraph, request, &instance);
  if (failure || error) {
    fail(failure ? failure_retain(failure) : failure_create(error));
    return true;
  }
  Program *program = instance.program;
  if (program->is_bypassable && executable_state(program->executable) == EXECUTABLE_COMPILING) {
    if (request->can_bypass) return false;
    executable_expedite(program->executable);
  }
  for (int i = 0; i < outputs.count; i++) {
    outputs.items[i]->form = instance_output_form(&instance, i);
    outputs.items[i]->birthplace = program->birthplace;
  }
  if ((error = queue_add(&instance, &subgraph, outputs.items))) fail(failure_create(error));
  if (events_are_verbose())
    events_add((Event){EVENT_CUT, cut_reason_name(request->reason), block_op_count(&subgraph.block), program->number,
                       subgraph_summarize(&subgraph)});
  return true;
}

// Launches the nodes without retiring them, for a new value that equals the given one.
static Value *launch_copy(const NodeVector *needed, Value *value, const Request *request) {
  subgraph_fill(&subgraph, 0, NULL, needed);
  subgraph_add_output(&subgraph, value);
  subgraph_seal(&subgraph, INT64_MAX);
  Value *copy = value_create(NULL, NULL);
  outputs.count = 0;
  VECTOR_PUSH(outputs, copy);
  launch(request);
  return copy;
}

static bool communicates(const NodeVector *cut) {
  for (int n = 0; n < cut->count; n++)
    if (cut->items[n]->plan->device_count) return true;
  return false;
}

static void replace_input(const NodeVector *cut, Value *input, Value *copy) {
  copy->overwritten_at = input->overwritten_at;
  for (int n = 0; n < cut->count; n++) {
    for (Value **slot = cut->items[n]->inputs; slot < cut->items[n]->inputs + cut->items[n]->plan->input_count;
         slot++) {
      if (*slot != input) continue;
      *slot = value_retain(copy);
      value_release(input);
    }
  }
  value_release(copy);
}

// How an input is padded, and whether a saved clone keeps it from being donated, depend on what each rank has done by
// itself. A program that all must share takes a plain, unshared copy of such an input.
static void make_inputs_plain(const NodeVector *cut, const CompileOptions *options) {
  ValueVector odd = {0};
  subgraph_fill(&subgraph, 0, NULL, cut);
  for (int i = 0; i < subgraph.inputs.count; i++) {
    Value *input = subgraph.inputs.items[i];
    bool is_shared = input->overwritten_at > cut->items[0]->sequence && input->references != input->uses;
    if (!input->failure && (is_shared || input->form->is_padded || input->form->is_permuted))
      VECTOR_PUSH(odd, value_retain(input));
  }
  for (int i = 0; i < odd.count; i++) {
    Request request = {options, CUT_COLLECTIVE, .is_fixed = true};
    replace_input(cut, odd.items[i], launch_copy(&(NodeVector){0}, odd.items[i], &request));
  }
  values_release(&odd);
}

// Returns whether all ranks share the program.
static bool flatten(const NodeVector *cut, const CompileOptions *options) {
  bool is_shared = communicates(cut);
  if (is_shared) make_inputs_plain(cut, options);
  subgraph_fill(&subgraph, 0, NULL, cut);
  choose_outputs(cut);
  subgraph_seal(&subgraph, is_shared ? cut->items[0]->sequence : 0);
  return is_shared;
}

static void cut_nodes(const Scope *scope, CutReason reason) {
  if (!nodes.count) return;
  bool is_shared = flatten(&nodes, scope->options);
  bool can_bypass = scope->mode == MODE_FUSE && !scope->is_deterministic && reason != CUT_RECORDING &&
                    !check_is_enabled() && !is_shared;
  bool is_launched = launch(&(Request){scope->options, reason, can_bypass ? is_worth_bypassing : NULL});
  // Oldest first, so that no node is freed as dead before its own turn.
  for (int n = 0; n < nodes.count; n++) {
    if (!is_launched) {
      flatten(&(NodeVector){nodes.items + n, 1}, scope->options);
      // A stand-in must give the buffers that the program it stands in for would.
      launch(&(Request){scope->options, CUT_QUICK_START, .is_fixed = true});
    }
    node_retire(nodes.items[n]);
  }
  nodes.count = 0;
}

void cut_before(int64_t boundary, const Scope *scope, CutReason reason) {
  for (Node *node = nodes_oldest(); node && node->sequence < boundary; node = node->newer) VECTOR_PUSH(nodes, node);
  cut_nodes(scope, reason);
}

Value *cut_for(Value *value, const Scope *scope, CutReason reason) {
  nodes_needed_for(1, &value, 0, &nodes);
  if (communicates(&nodes)) {
    nodes.count = 0;
    cut_before(INT64_MAX, scope, reason);
  } else if (scope->is_spmd) {
    Value *copy = launch_copy(&nodes, value, &(Request){scope->options, reason});
    nodes.count = 0;
    return copy;
  } else {
    cut_nodes(scope, reason);
  }
  return value_retain(value);
}

Error *cut_prepare(const Scope *scope, CutReason reason, Program **out) {
  *out = NULL;
  for (Node *node = nodes_oldest(); node; node = node->newer) VECTOR_PUSH(nodes, node);
  if (!nodes.count) return NULL;
  flatten(&nodes, scope->options);
  for (int n = 0; n < nodes.count; n++) node_make_optional(nodes.items[n]);
  nodes.count = 0;
  if (failure_among_inputs()) return NULL;
  Instance instance;
  TRY(programs_find(&subgraph, &(Request){scope->options, reason}, &instance));
  *out = program_retain(instance.program);
  return NULL;
}
