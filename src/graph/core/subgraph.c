#include "graph/core/subgraph.h"

#include "lowering/composite.h"

static int by_sequence(const void *x, const void *y) {
  int64_t first = (*(Node *const *)x)->sequence, second = (*(Node *const *)y)->sequence;
  return (first > second) - (first < second);
}

static void add_producers(int64_t mark, int count, Value *const *values, int64_t recorder, NodeVector *nodes) {
  for (int i = 0; i < count; i++) {
    Node *node = values[i]->node;
    if (!node || node->recorder != recorder || node->mark == mark) continue;
    node->mark = mark;
    VECTOR_PUSH(*nodes, node);
  }
}

void nodes_needed_for(Device *device, int count, Value *const *values, int64_t recorder, NodeVector *nodes) {
  int64_t mark = ++device->last_mark;
  add_producers(mark, count, values, recorder, nodes);
  for (int i = 0; i < nodes->count; i++) {
    const Node *node = nodes->items[i];
    add_producers(mark, node->plan->input_count, node->inputs, recorder, nodes);
    for (int r = 0; r < node->plan->result_count; r++)
      for (const Undo *undo = node->results[r] ? node->results[r]->undos : NULL; undo; undo = undo->next)
        add_producers(mark, 1, &undo->value, recorder, nodes);
  }
  if (nodes->count > 1) qsort(nodes->items, (size_t)nodes->count, sizeof(Node *), by_sequence);
}

static void assign_index(const Subgraph *subgraph, Value *value, int index) {
  value->mark = subgraph->mark;
  value->index = index;
  value->uses = 0;
}

int subgraph_operand_for(Subgraph *subgraph, Value *value) {
  if (value->mark != subgraph->mark) {
    assign_index(subgraph, value, -1 - subgraph->block.input_count++);
    VECTOR_PUSH(subgraph->inputs, value);
  }
  return value->index;
}

// The label is the newest plan's.
static void add_label(Block *block, const char *label) {
  while (block->labels.count < block->plans.count - 1) VECTOR_PUSH(block->labels, NULL);
  VECTOR_PUSH(block->labels, label);
}

// An Undo gives up its reference when its value is cut, so that reference is no reason to return or to keep a value.
static void count_undos_as_uses(const Subgraph *subgraph, const Node *node) {
  for (int i = 0; i < node->plan->result_count; i++)
    for (const Undo *undo = node->results[i] ? node->results[i]->undos : NULL; undo; undo = undo->next)
      if (undo->value->mark == subgraph->mark) undo->value->uses++;
}

void subgraph_fill(Device *device, Subgraph *subgraph, int input_count, Value *const *inputs, const NodeVector *nodes) {
  block_clear(&subgraph->block);
  subgraph->inputs.count = subgraph->donated.count = 0;
  subgraph->orders = ORDERS_WITHIN;
  subgraph->output_order = NULL;
  subgraph->mark = ++device->last_mark;
  for (int i = 0; i < input_count; i++) subgraph_operand_for(subgraph, inputs[i]);
  for (int n = 0; n < nodes->count; n++) {
    const Node *node = nodes->items[n];
    VECTOR_PUSH(subgraph->block.plans, node->plan);
    if (node->recorder) VECTOR_PUSH(subgraph->block.sites, node->site);
    if (node->label) add_label(&subgraph->block, node->label);
    for (int i = 0; i < node->plan->input_count; i++) {
      int operand = subgraph_operand_for(subgraph, node->inputs[i]);
      VECTOR_PUSH(subgraph->block.operands, operand);
      node->inputs[i]->uses++;
    }
    for (int i = 0; i < node->plan->number_count; i++) VECTOR_PUSH(subgraph->block.numbers, node->numbers[i]);
    for (int i = 0; i < node->plan->result_count; i++, subgraph->block.result_count++)
      if (node->results[i]) assign_index(subgraph, node->results[i], subgraph->block.result_count);
  }
  for (int n = 0; n < nodes->count; n++) count_undos_as_uses(subgraph, nodes->items[n]);
}

void subgraph_add_output(Subgraph *subgraph, Value *value) {
  int operand = subgraph_operand_for(subgraph, value);
  VECTOR_PUSH(subgraph->block.outputs, operand);
}

void subgraph_seal(Subgraph *subgraph, int64_t donates_after) {
  Hasher hash = {0};
  block_hash_structure(&subgraph->block, &hash);
  hash_int(&hash, subgraph->orders);
  if (subgraph->output_order) hash_ints(&hash, subgraph->output_order, subgraph->inputs.items[0]->shape->rank);
  if (subgraph->output_tiling) hash_fingerprint(&hash, subgraph->output_tiling->fingerprint);
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const Value *input = subgraph->inputs.items[i];
    bool donated = input->overwritten_at > donates_after && input->references == input->uses;
    VECTOR_PUSH(subgraph->donated, donated);
    hash_int(&hash, input->shape ? input->shape->dtype | input->shape->rank << 8 | donated << 16 : DTYPE_NONE);
  }
  subgraph->structure = hash_finish(&hash);
  subgraph->device_count = block_device_count(&subgraph->block);
}

void subgraph_destroy(Subgraph *subgraph) {
  block_destroy(&subgraph->block);
  VECTOR_FREE(subgraph->inputs);
  VECTOR_FREE(subgraph->donated);
}

void subgraph_symbols(const Subgraph *subgraph, IntVector *symbols) {
  symbols->count = 0;
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const PaddedShape *shape = subgraph->inputs.items[i]->shape;
    for (int f = 0; shape->is_padded && f < shape->factor_count; f++)
      if (shape->factors[f].is_padded) VECTOR_PUSH(*symbols, shape->factors[f].size);
  }
  for (int i = 0; i < subgraph->block.plans.count; i++) {
    const Plan *plan = subgraph->block.plans.items[i];
    for (int s = 0; s < plan->slot_count; s++) VECTOR_PUSH(*symbols, plan->slots[s].value);
  }
}

const Composite *subgraph_compiled_graph(const Subgraph *subgraph) {
  for (int i = 0; i < subgraph->block.plans.count; i++)
    if (subgraph->block.plans.items[i]->composite) return subgraph->block.plans.items[i]->composite;
  return NULL;
}
