#include "graph/value.h"

#include "graph/births.h"
#include "graph/state.h"

static Node *oldest, *newest;
static int64_t next_sequence = 1;
static Value *last_with_buffer;

Failure *failure_create(Error *error) { return mem_copy(&(Failure){1, false, error}, sizeof(Failure)); }

Failure *failure_retain(Failure *failure) {
  failure->references++;
  return failure;
}

void failure_release(Failure *failure) {
  if (!failure || --failure->references) return;
  error_destroy(failure->error);
  free(failure);
}

Value *value_create(Form *form, DeviceBuffer *buffer) {
  Value *value = recycler_take(&graph.recycler, sizeof *value);
  *value = (Value){.references = 1, .form = form};
  if (buffer) value_set_buffer(value, buffer);
  return value;
}

Value *value_retain(Value *value) {
  value->references++;
  return value;
}

void value_set_buffer(Value *value, DeviceBuffer *buffer) {
  value->buffer = buffer;
  value->earlier = last_with_buffer;
  value->later = NULL;
  if (last_with_buffer) last_with_buffer->later = value;
  last_with_buffer = value;
  gauges_add(value->form->bytes);
}

static void value_drop_buffer(Value *value) {
  if (!value->buffer) return;
  buffer_destroy(value->buffer);
  value->buffer = NULL;
  *(value->later ? &value->later->earlier : &last_with_buffer) = value->earlier;
  if (value->earlier) value->earlier->later = value->later;
  gauges_remove(value->form->bytes);
}

void values_drop_all_buffers(void) {
  while (last_with_buffer) value_drop_buffer(last_with_buffer);
}

static void value_free(Value *value) {
  value_drop_buffer(value);
  form_release(value->form);
  failure_release(value->failure);
  recycler_give(&graph.recycler, value, sizeof *value);
}

void value_unhold(Value *value) {
  if (--value->holds == 0 && value->references == 0) value_free(value);
}

static void unlink_node(Node *node) {
  if (node->recorder) return;
  *(node->older ? &node->older->newer : &oldest) = node->newer;
  *(node->newer ? &node->newer->older : &newest) = node->older;
  graph.stats.pending_ops--;
}

// A node that this kills is pushed on *dead, linked by older.
static void drop_reference(Value *value, Node **dead) {
  if (--value->references) return;
  if (value->birthplace) births_note_death(value->birthplace);
  Node *node = value->node;
  if (node) node->results[value->result] = NULL;
  if (!value->holds) value_free(value);
  if (!node || --node->live_results) return;
  unlink_node(node);
  node->older = *dead;
  *dead = node;
}

static size_t node_bytes(const Plan *plan) {
  return sizeof(Node) + (size_t)(plan->input_count + plan->result_count) * sizeof(Value *) +
         (size_t)plan->number_count * sizeof(Number);
}

// A work list rather than recursion, since chains of nodes can be very long.
static void free_nodes(Node *dead) {
  while (dead) {
    Node *node = dead;
    dead = node->older;
    for (int i = 0; i < node->plan->input_count; i++) drop_reference(node->inputs[i], &dead);
    Plan *plan = node->plan;
    recycler_give(&graph.recycler, node, node_bytes(plan));
    plan_release(plan);
  }
}

void value_release(Value *value) {
  Node *dead = NULL;
  if (value) drop_reference(value, &dead);
  free_nodes(dead);
}

Node *node_create(Plan *plan, Value *const *inputs, const Number *numbers, int64_t recorder) {
  Node *node = recycler_take(&graph.recycler, node_bytes(plan));
  *node = (Node){plan_retain(plan), next_sequence++, recorder, .inputs = (Value **)(node + 1)};
  node->results = node->inputs + plan->input_count;
  node->numbers = (Number *)(node->results + plan->result_count);
  for (int i = 0; i < plan->number_count; i++) node->numbers[i] = numbers[i];
  for (int i = 0; i < plan->input_count; i++) node->inputs[i] = value_retain(inputs[i]);
  for (int i = 0; i < plan->result_count; i++) {
    Value *result = node->results[i] = plan->results[i].geometry ? value_create(NULL, NULL) : NULL;
    if (!result) continue;
    result->node = node;
    result->result = i;
    result->recorder = recorder;
    node->live_results++;
  }
  if (recorder) return node;
  node->live_results += plan->device_count > 0;
  node->older = newest;
  *(newest ? &newest->newer : &oldest) = node;
  newest = node;
  graph.stats.pending_ops++;
  return node;
}

void node_make_optional(Node *node) { node->live_results -= node->plan->device_count > 0; }

void node_retire(Node *node) {
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i]) node->results[i]->node = NULL;
  unlink_node(node);
  node->older = NULL;
  free_nodes(node);
}

Node *nodes_oldest(void) { return oldest; }

int64_t nodes_next_sequence(void) { return next_sequence; }
