#include "graph/cut.h"

#include "graph/events.h"
#include "graph/programs.h"
#include "graph/queue.h"
#include "graph/state.h"

// Scratch, under the lock.
static NodeVector nodes;
static ValueVector outputs;
static Subgraph subgraph;

// A result is an output if anything outside the cut still refers to it.
static void choose_outputs(void) {
  outputs.count = 0;
  for (int n = 0; n < nodes.count; n++) {
    const Node *node = nodes.items[n];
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
    if (subgraph.inputs.items[i]->failure) return failure_retain(subgraph.inputs.items[i]->failure);
  return NULL;
}

static void launch(const Scope *scope, CutReason reason) {
  Instance instance = {0};
  Failure *failure = failure_among_inputs();
  Error *error = failure ? NULL : programs_find(&subgraph, scope->options, reason, &instance);
  if (failure || error) {
    queue_add_failure(failure ? failure : failure_create(error), outputs.count, outputs.items);
    return;
  }
  for (int i = 0; i < outputs.count; i++) {
    outputs.items[i]->form = instance_output_form(&instance, i);
    outputs.items[i]->birthplace = instance.program->birthplace;
  }
  queue_add(&instance, &subgraph, outputs.items);
  if (events_are_verbose())
    events_add((Event){EVENT_CUT, cut_reason_name(reason), nodes.count, instance.program->number,
                       subgraph_summarize(&subgraph)});
}

static void cut_nodes(const Scope *scope, CutReason reason) {
  if (!nodes.count) return;
  subgraph_fill(&subgraph, 0, NULL, &nodes);
  choose_outputs();
  subgraph_seal(&subgraph, true);
  launch(scope, reason);
  // Oldest first, so that no node is freed as dead before its own turn.
  for (int n = 0; n < nodes.count; n++) node_retire(nodes.items[n]);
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
