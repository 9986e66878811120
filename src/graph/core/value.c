#include "graph/core/value.h"

#include "graph/core/memory.h"

// Padding counts from the cut until the last reference, so that what the policy does is the same at any speed.
static void stop_budgeting(Value *value) {
  if (value->is_budgeted) size_policy_note_held(value->device->size_policy, value->shape, -1);
  value->is_budgeted = false;
}

void value_set_shape(Value *value, PaddedShape *shape) {
  stop_budgeting(value);
  padded_shape_release(value->shape);
  value->shape = shape;
  value->is_budgeted = shape->is_padded && value->references;
  if (value->is_budgeted) size_policy_note_held(value->device->size_policy, shape, 1);
}

Value *value_create(Device *device, PaddedShape *shape, DeviceBuffer *buffer) {
  Value *value = recycler_take(&device->recycler, sizeof *value);
  *value = (Value){device, .references = 1};
  if (shape) value_set_shape(value, shape);
  if (buffer) value_set_buffer(value, buffer);
  return value;
}

Value *value_retain(Value *value) {
  value->references++;
  return value;
}

void value_set_buffer(Value *value, DeviceBuffer *buffer) {
  Device *device = value->device;
  value->buffer = buffer;
  value->earlier = device->last_with_buffer;
  value->later = NULL;
  if (device->last_with_buffer) device->last_with_buffer->later = value;
  device->last_with_buffer = value;
  memory_add(device, value->shape->bytes, value->shape->data_bytes);
}

static void value_drop_buffer(Value *value) {
  if (!value->buffer) return;
  Device *device = value->device;
  buffer_destroy(value->buffer);
  value->buffer = NULL;
  *(value->later ? &value->later->earlier : &device->last_with_buffer) = value->earlier;
  if (value->earlier) value->earlier->later = value->later;
  memory_remove(device, value->shape->bytes, value->shape->data_bytes);
}

void value_replace_buffer(Value *value, PaddedShape *shape, DeviceBuffer *buffer) {
  value_drop_buffer(value);
  value_set_shape(value, shape);
  value_set_buffer(value, buffer);
}

void values_drop_all_buffers(Device *device) {
  while (device->last_with_buffer) value_drop_buffer(device->last_with_buffer);
}

static void refer_to_replaced(Value *value) {
  for (Undo *undo = value->undos; undo; undo = undo->next) {
    if (undo->is_reference) continue;
    undo->is_reference = true;
    undo->value->references++;
    undo->value->holds--;
  }
}

void value_fail(Value *value, Failure *failure) {
  if (!value->failure) value->failure = failure_retain(failure);
  refer_to_replaced(value);
}

Error *value_check_not_lost(const Value *value) {
  if (!value->failure || !value->failure->is_reported) return NULL;
  return error_prefix(failure_report(value->device, value->failure),
                      "this tensor holds no data, since computing it failed earlier");
}

static void kill_undos(Device *device, Undo *first) {
  for (Undo *undo = first, *next; undo; undo = next) {
    next = undo->next;
    undo->next = device->dead_undos;
    device->dead_undos = undo;
  }
}

static void value_free(Value *value) {
  kill_undos(value->device, value->undos);
  value_drop_buffer(value);
  padded_shape_release(value->shape);
  failure_release(value->failure);
  recycler_give(&value->device->recycler, value, sizeof *value);
}

static void drop_hold(Value *value) {
  if (--value->holds == 0 && value->references == 0) value_free(value);
}

static void link_node(Node *node) {
  Device *device = node->device;
  node->live_results += node->plan->device_count > 0;
  node->older = device->newest_node;
  node->newer = NULL;
  *(device->newest_node ? &device->newest_node->newer : &device->oldest_node) = node;
  device->newest_node = node;
  device->stats.pending_ops++;
}

static void unlink_node(Node *node) {
  if (node->recorder) return;
  Device *device = node->device;
  *(node->older ? &node->older->newer : &device->oldest_node) = node->newer;
  *(node->newer ? &node->newer->older : &device->newest_node) = node->older;
  device->stats.pending_ops--;
}

// A node that loses its last result is pushed on *dead, a list that is linked by `older`.
static void drop_reference(Value *value, Node **dead) {
  if (--value->references) return;
  stop_budgeting(value);
  if (value->origin) size_policy_note_freed(value->device->size_policy, value->origin);
  Node *node = value->node;
  if (node) {
    node->results[value->result] = NULL;
    kill_undos(value->device, value->undos);
    value->undos = NULL;
  }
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

static void node_free(Node *node) {
  Plan *plan = node->plan;
  recycler_give(&node->device->recycler, node, node_bytes(plan));
  plan_release(plan);
}

// This uses work lists rather than recursion, since chains of nodes and of writes can be very long.
static void free_dead(Device *device, Node *dead) {
  while (dead || device->dead_undos) {
    if (dead) {
      Node *node = dead;
      dead = node->older;
      for (int i = 0; i < node->plan->input_count; i++) drop_reference(node->inputs[i], &dead);
      node_free(node);
      continue;
    }
    Undo *undo = device->dead_undos;
    device->dead_undos = undo->next;
    if (undo->is_reference)
      drop_reference(undo->value, &dead);
    else
      drop_hold(undo->value);
    geometry_release(undo->geometry);
    recycler_give(&device->recycler, undo, sizeof *undo);
  }
}

void value_release(Value *value) {
  if (!value) return;
  Device *device = value->device;
  Node *dead = NULL;
  drop_reference(value, &dead);
  free_dead(device, dead);
}

void values_release(ValueVector *values) {
  for (int i = 0; i < values->count; i++) value_release(values->items[i]);
  VECTOR_FREE(*values);
}

void value_unhold(Value *value) {
  Device *device = value->device;
  drop_hold(value);
  if (device->dead_undos) free_dead(device, NULL);
}

void undos_free(Device *device, Undo *first) {
  kill_undos(device, first);
  free_dead(device, NULL);
}

void value_forget_undos(Value *value) {
  Undo *first = value->undos;
  value->undos = NULL;
  if (first) undos_free(value->device, first);
}

Node *node_create(Plan *plan, Value *const *inputs, const Number *numbers, const Scope *scope) {
  Device *device = scope->device;
  int64_t recorder = recorder_id(scope->recorder);
  Node *node = recycler_take(&device->recycler, node_bytes(plan));
  *node = (Node){plan_retain(plan), device, device->next_sequence++, recorder, .inputs = (Value **)(node + 1)};
  node->site = scope->site;
  node->label = scope->label;
  node->options = scope->options;
  if (plan->has_checks) node->thread = device_current_thread(device);
  node->results = node->inputs + plan->input_count;
  node->numbers = (Number *)(node->results + plan->result_count);
  for (int i = 0; i < plan->number_count; i++) node->numbers[i] = numbers[i];
  for (int i = 0; i < plan->input_count; i++) node->inputs[i] = value_retain(inputs[i]);
  for (int i = 0; i < plan->result_count; i++) {
    Value *result = node->results[i] = plan->results[i].geometry ? value_create(device, NULL, NULL) : NULL;
    if (!result) continue;
    result->node = node;
    result->result = i;
    result->recorder = recorder;
    node->live_results++;
  }
  if (!recorder) link_node(node);
  return node;
}

void node_make_optional(Node *node) { node->live_results -= node->plan->device_count > 0; }

void node_retire(Node *node) {
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i]) node->results[i]->node = NULL;
  unlink_node(node);
  node->older = NULL;
  free_dead(node->device, node);
}

static void hold_replaced(Value *value) {
  for (Undo *undo = value->undos; undo; undo = undo->next) {
    if (!undo->is_reference) continue;
    undo->is_reference = false;
    undo->value->holds++;
    value_release(undo->value);
  }
}

void node_queue(Node *node) {
  unlink_node(node);
  for (int i = 0; i < node->plan->result_count; i++) {
    Value *result = node->results[i];
    if (!result) continue;
    result->node = NULL;
    result->holds++;
  }
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i] && node->results[i]->undos) hold_replaced(node->results[i]);
  for (int i = 0; i < node->plan->input_count; i++) value_release(node->inputs[i]);
}

void node_revive(Node *node) {
  for (int i = 0; i < node->plan->input_count; i++) value_retain(node->inputs[i]);
  node->live_results = 0;
  for (int i = 0; i < node->plan->result_count; i++) {
    Value *result = node->results[i];
    if (!result) continue;
    // One that is not an output gets its references back when the later nodes do.
    result->holds--;
    result->node = node;
    node->live_results++;
    refer_to_replaced(result);
  }
  link_node(node);
}

void node_free_queued(Node *node) {
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i]) value_unhold(node->results[i]);
  node_free(node);
}

void node_fail(const Node *node, Failure *failure) {
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i]) value_fail(node->results[i], failure);
}

void node_forget_undos(const Node *node) {
  for (int i = 0; i < node->plan->result_count; i++)
    if (node->results[i]) value_forget_undos(node->results[i]);
}

Geometry *value_row_major_geometry(const Value *value) {
  if (value->node) {
    const View *view = &value->node->plan->results[value->result].geometry->view;
    return geometry_create_row_major(view->dtype, view->rank, view->sizes);
  }
  int64_t sizes[MAX_RANK];
  padded_shape_sizes(value->shape, sizes);
  return geometry_create_row_major(value->shape->dtype, value->shape->rank, sizes);
}
