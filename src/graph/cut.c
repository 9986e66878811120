#include "graph/cut.h"

#include "base/map.h"
#include "graph/events.h"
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

static void flatten(const NodeVector *cut) {
  subgraph_fill(&subgraph, 0, NULL, cut);
  choose_outputs(cut);
  subgraph_seal(&subgraph, true);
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

// Returns false, having launched nothing, if the nodes should run one by one instead.
static bool launch(const NodeVector *cut, const Request *request) {
  flatten(cut);
  Instance instance = {0};
  Failure *failure = failure_among_inputs();
  Error *error = failure ? NULL : programs_find(&subgraph, request, &instance);
  if (failure || error) {
    queue_add_failure(failure ? failure_retain(failure) : failure_create(error), outputs.count, outputs.items);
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
  queue_add(&instance, &subgraph, outputs.items);
  if (events_are_verbose())
    events_add((Event){EVENT_CUT, cut_reason_name(request->reason), block_op_count(&subgraph.block), program->number,
                       subgraph_summarize(&subgraph)});
  return true;
}

static void cut_nodes(const Scope *scope, CutReason reason) {
  if (!nodes.count) return;
  bool can_bypass =
      scope->mode == MODE_FUSE && !scope->is_deterministic && reason != CUT_RECORDING && !check_is_enabled();
  bool is_launched = launch(&nodes, &(Request){scope->options, reason, can_bypass ? is_worth_bypassing : NULL});
  // Oldest first, so that no node is freed as dead before its own turn.
  for (int n = 0; n < nodes.count; n++) {
    if (!is_launched) launch(&(NodeVector){nodes.items + n, 1}, &(Request){scope->options, CUT_QUICK_START});
    node_retire(nodes.items[n]);
  }
  nodes.count = 0;
}

void cut_before(int64_t boundary, const Scope *scope, CutReason reason) {
  for (Node *node = nodes_oldest(); node && node->sequence < boundary; node = node->newer) VECTOR_PUSH(nodes, node);
  cut_nodes(scope, reason);
}

void cut_for(Value *value, const Scope *scope, CutReason reason) {
  nodes_needed_for(1, &value, 0, &nodes);
  cut_nodes(scope, reason);
}

Error *cut_prepare(const Scope *scope, CutReason reason, Program **out) {
  *out = NULL;
  for (Node *node = nodes_oldest(); node; node = node->newer) VECTOR_PUSH(nodes, node);
  if (!nodes.count) return NULL;
  flatten(&nodes);
  nodes.count = 0;
  if (failure_among_inputs()) return NULL;
  Instance instance;
  TRY(programs_find(&subgraph, &(Request){scope->options, reason}, &instance));
  *out = program_retain(instance.program);
  return NULL;
}
