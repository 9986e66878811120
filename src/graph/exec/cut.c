#include "graph/exec/cut.h"

#include "graph/compile/events.h"
#include "graph/exec/enqueue.h"
#include "graph/exec/equal_values.h"
#include "graph/exec/lists.h"
#include "graph/exec/queue.h"
#include "pjrt/check.h"

enum { QUICK_START_OPS = 128, QUICK_START_OPS_PER_PROGRAM = 12 };
// A longer training step compiles in the background.
enum { LONGEST_AWAITED_STEP = 2048 };

// Each cut reuses these, so that it allocates nothing.
struct CutScratch {
  NodeVector nodes;
  ValueVector outputs;
  Subgraph subgraph;
  ListOps list_ops;
  Map list_uses;
  OrderCache orders;
  CutReason last_reason;
};

CutScratch *cut_scratch_create(void) { return mem_zeroed(sizeof(CutScratch)); }

void cut_scratch_destroy(CutScratch *scratch) {
  VECTOR_FREE(scratch->nodes);
  VECTOR_FREE(scratch->outputs);
  VECTOR_FREE(scratch->list_ops);
  map_destroy(&scratch->list_uses, free);
  order_cache_clear(&scratch->orders);
  subgraph_destroy(&scratch->subgraph);
  free(scratch);
}

// A result is an output if anything outside the cut still refers to it.
static void choose_outputs(Device *device, const NodeVector *cut) {
  Subgraph *subgraph = &device->cut_scratch->subgraph;
  ValueVector *outputs = &device->cut_scratch->outputs;
  outputs->count = 0;
  for (int n = 0; n < cut->count; n++) {
    const Node *node = cut->items[n];
    for (int i = 0; i < node->plan->result_count; i++) {
      Value *result = node->results[i];
      if (!result || result->references == result->uses) continue;
      subgraph_add_output(subgraph, result);
      VECTOR_PUSH(*outputs, result);
    }
  }
}

// Whether compiling each distinct op would be much quicker than compiling them all together.
static bool is_worth_bypassing(const Subgraph *whole) {
  if (whole->block.plans.count < QUICK_START_OPS) return false;
  Map distinct = {0};
  for (int i = 0; i < whole->block.plans.count; i++) {
    Plan *plan = whole->block.plans.items[i];
    map_put(&distinct, fingerprint_of_ints(&(int64_t){(intptr_t)plan}, 1), plan);
  }
  bool is_worth_it = distinct.count * QUICK_START_OPS_PER_PROGRAM <= (size_t)whole->block.plans.count;
  map_destroy(&distinct, NULL);
  return is_worth_it;
}

static bool is_long_step(const Subgraph *step) { return block_op_count(&step->block) > LONGEST_AWAITED_STEP; }

static bool try_launch(Device *device, const NodeVector *cut, const ProgramRequest *request, Failure *cause,
                       Failure **failure) {
  CutScratch *scratch = device->cut_scratch;
  return enqueue(device, &scratch->subgraph, cut, &scratch->outputs, request, cause, failure);
}

static void fail_node(Device *device, Node *node, Failure *failure) {
  Subgraph *subgraph = &device->cut_scratch->subgraph;
  if (node->plan->device_count) {
    subgraph_fill(device, subgraph, 0, NULL, &(NodeVector){&node, 1});
    collectives_abandon(device, &subgraph->block, failure->error);
  }
  queue_add_failure(device, failure);
  node_fail(node, failure);
  node_retire(node);
}

static bool communicates(const NodeVector *cut) {
  for (int n = 0; n < cut->count; n++)
    if (cut->items[n]->plan->device_count) return true;
  return false;
}

static void flatten(Device *device, const NodeVector *cut, const CompileOptions *options) {
  Subgraph *subgraph = &device->cut_scratch->subgraph;
  bool is_shared = communicates(cut);
  if (is_shared) make_inputs_plain(device, cut, options, subgraph);
  subgraph_fill(device, subgraph, 0, NULL, cut);
  choose_outputs(device, cut);
  if (!is_shared) subgraph->orders = ORDERS_OF_OUTPUTS;
  subgraph_seal(subgraph, is_shared ? cut->items[0]->sequence : 0);
}

// A rank's own history must not shape a program that all share, so such a program chooses no orders.
static bool choose_moves(Device *device, Moves *moves) {
  CutScratch *scratch = device->cut_scratch;
  if (scratch->subgraph.orders == ORDERS_OF_OUTPUTS)
    orders_choose_moves(&scratch->orders, &scratch->subgraph, device->settings.target, moves);
  return moves->count;
}

// Oldest first, so that no node is freed as dead before its own turn. The outputs have no padding, as those of the
// program that these stand in for usually have none. Without options, each node has those that it was recorded under.
static void launch_one_by_one(Device *device, const NodeVector *cut, const CompileOptions *const *options,
                              CutReason reason, Failure *cause) {
  for (int n = 0; n < cut->count; n++) {
    NodeVector one = {cut->items + n, 1};
    Node *node = cut->items[n];
    // The other ranks have run a whole program, and will not join this one in a part of it.
    if (node->plan->device_count) {
      fail_node(device, node, cause);
      continue;
    }
    ProgramRequest request = {options ? *options : node->options, reason, .must_be_unpadded = true};
    flatten(device, &one, request.options);
    Failure *failure;
    if (try_launch(device, &one, &request, cause, &failure)) continue;
    fail_node(device, node, failure);
    failure_release(failure);
  }
}

// Returns false if it has left the nodes pending, as it does with a whole step whose program is not ready.
static bool cut_together(const NodeVector *cut, const Scope *scope, CutReason reason, bool is_step) {
  Device *device = scope->device;
  flatten(device, cut, scope->options);
  for (Moves moves = {0}; choose_moves(device, &moves); flatten(device, cut, scope->options))
    launch_moves(&moves, scope->options);
  ProgramRequest request = {scope->options, reason, .is_step = is_step};
  if (!scope->is_deterministic && !check_is_enabled() && !device->cut_scratch->subgraph.device_count) {
    if (is_step) request.can_bypass = is_long_step;
    if (!is_step && scope->mode == MODE_FUSE && reason != CUT_RECORDING) request.can_bypass = is_worth_bypassing;
  }
  Failure *failure;
  if (try_launch(device, cut, &request, NULL, &failure)) return true;
  if (!failure) {
    if (is_step) return false;
    launch_one_by_one(device, cut, &scope->options, CUT_QUICK_START, NULL);
  } else if (cut->count == 1) {
    fail_node(device, cut->items[0], failure);
  } else {
    queue_add_failure(device, failure);
    launch_one_by_one(device, cut, NULL, CUT_AFTER_FAILURE, failure);
  }
  failure_release(failure);
  return true;
}

// A program has one status word, so its checks must all be one thread's. That yields to what the ranks must share.
static int count_for_one_thread(const NodeVector *cut) {
  const Node *checking = NULL;
  for (int n = 0; n < cut->count; n++) {
    if (!cut->items[n]->plan->has_checks) continue;
    if (checking && checking->thread != cut->items[n]->thread) return communicates(cut) ? cut->count : n;
    checking = cut->items[n];
  }
  return cut->count;
}

void cut_note_list_op(Device *device, int64_t first_sequence) {
  list_ops_add(&device->cut_scratch->list_ops, device, first_sequence);
}

static void cut_in_parts(const NodeVector *cut, const Scope *scope, CutReason reason) {
  CutScratch *scratch = scope->device->cut_scratch;
  ListSetting setting = LISTS_OF_FUSED_STEP;
  if (reason == CUT_REPEAT || scratch->last_reason == CUT_REPEAT) setting = LISTS_OF_BROKEN_STEP;
  if (reason == CUT_EACH_OP || reason == CUT_DEBUG) setting = lists_note_use(&scratch->list_uses, cut);
  Parts parts = lists_divide(cut, &scratch->list_ops, setting);
  for (int i = 0, first = 0; i < parts.ends.count; first = parts.ends.items[i++])
    cut_together(&(NodeVector){parts.nodes.items + first, parts.ends.items[i] - first}, scope, reason, false);
  VECTOR_FREE(parts.nodes);
  VECTOR_FREE(parts.ends);
}

static bool cut_nodes(const Scope *scope, CutReason reason, bool is_step) {
  Device *device = scope->device;
  NodeVector *nodes = &device->cut_scratch->nodes;
  bool is_cut = true;
  for (int first = 0, count; is_cut && first < nodes->count; first += count) {
    count = nodes->count - first;
    if (count > 1) count = count_for_one_thread(&(NodeVector){nodes->items + first, count});
    NodeVector cut = {nodes->items + first, count};
    // How a list is divided depends on its padding, which may differ among the ranks.
    bool divides = count > LONGEST_WHOLE_LIST && !is_step && !communicates(&cut);
    if (divides)
      cut_in_parts(&cut, scope, reason);
    else
      is_cut = cut_together(&cut, scope, reason, is_step);
  }
  device->cut_scratch->last_reason = reason;
  nodes->count = 0;
  return is_cut;
}

static bool launch_together(Device *device, const NodeVector *cut) {
  ProgramRequest request = {cut->items[cut->count - 1]->options, CUT_AFTER_FAILURE, .must_be_unpadded = true};
  flatten(device, cut, request.options);
  Failure *failure;
  bool is_launched = try_launch(device, cut, &request, NULL, &failure);
  if (!is_launched) failure_release(failure);
  return is_launched;
}

void cut_again(const Launch *launch, Failure *cause) {
  Device *device = launch->device;
  // Later launches and downloads may need these, and have only holds on them.
  ValueVector needed = {0};
  for (int i = 0; i < launch->program->output_count; i++) VECTOR_PUSH(needed, value_retain(launch->outputs[i]));
  for (int i = 0; i < launch->input_count; i++)
    if (!launch->donated[i]) VECTOR_PUSH(needed, value_retain(launch->inputs[i]));
  for (int n = 0; n < launch->node_count; n++) node_revive(launch->nodes[n]);
  // This may be a thread of the core's own, whose events nobody takes.
  Event *earlier = events_take();
  NodeVector nodes = {launch->nodes, launch->node_count};
  // Where only padding has been given back, the ops stay together, since apart they would need more memory.
  bool stays_whole = !cause && size_policy_is_paused(device->size_policy);
  if (!stays_whole || !launch_together(device, &nodes))
    launch_one_by_one(device, &nodes, NULL, CUT_AFTER_FAILURE, cause);
  events_replace(earlier);
  values_release(&needed);
}

void cut_failed_nodes(Device *device) {
  for (Node *node = device->oldest_node, *next; node; node = next) {
    next = node->newer;
    Failure *failure = NULL;
    for (int i = 0; !failure && i < node->plan->input_count; i++) failure = node->inputs[i]->failure;
    if (failure) fail_node(device, node, failure);
  }
}

static void list_nodes_before(Device *device, int64_t boundary) {
  for (Node *node = device->oldest_node; node && node->sequence < boundary; node = node->newer)
    VECTOR_PUSH(device->cut_scratch->nodes, node);
}

void cut_before(int64_t boundary, const Scope *scope, CutReason reason) {
  list_nodes_before(scope->device, boundary);
  cut_nodes(scope, reason, false);
}

bool cut_step(int64_t boundary, const Scope *scope, CutReason reason) {
  list_nodes_before(scope->device, boundary);
  return cut_nodes(scope, reason, true);
}

Value *cut_for(Value *value, const Scope *scope, CutReason reason) {
  Device *device = scope->device;
  NodeVector *nodes = &device->cut_scratch->nodes;
  nodes_needed_for(device, 1, &value, 0, nodes);
  if (communicates(nodes)) {
    nodes->count = 0;
    cut_before(INT64_MAX, scope, reason);
  } else if (scope->is_spmd) {
    Value *copy = launch_equal_value(nodes, value, NULL, &(ProgramRequest){scope->options, reason});
    nodes->count = 0;
    return copy;
  } else {
    cut_nodes(scope, reason, false);
  }
  return value_retain(value);
}

Error *cut_prepare(const Scope *scope, CutReason reason, Moves *moves, Program **out) {
  Device *device = scope->device;
  Subgraph *subgraph = &device->cut_scratch->subgraph;
  NodeVector *nodes = &device->cut_scratch->nodes;
  *out = NULL;
  list_nodes_before(device, INT64_MAX);
  if (!nodes->count) return NULL;
  flatten(device, nodes, scope->options);
  choose_moves(device, moves);
  for (int n = 0; n < nodes->count; n++) node_make_optional(nodes->items[n]);
  nodes->count = 0;
  if (subgraph_failed_input(subgraph) || moves->count) return NULL;
  BoundProgram bound;
  TRY(program_cache_get(device, subgraph, &(ProgramRequest){scope->options, reason}, &bound));
  *out = program_retain(bound.program);
  return NULL;
}
