#include "graph/capture/capture.h"

#include "graph/capture/recording_data.h"
#include "graph/core/memory.h"
#include "graph/core/placeholder.h"
#include "graph/eager/record.h"
#include "graph/exec/enter.h"

void recorder_set_literal(Recorder *recorder, bool is_literal) {
  if (recorder->borrower != recorder) recorder->takes_literals = is_literal;
}

Recorder *recorder_create(Device *device, Recorder *parent, bool outlives_parent) {
  Recorder recorder = {device, atomic_fetch_add(&device->last_recorder, 1) + 1, parent, .takes_literals = true};
  if (parent && !outlives_parent) recorder.borrower = parent->borrower;
  return mem_copy(&recorder, sizeof recorder);
}

static void release_value(void *value) { value_release(value); }

void recorder_destroy(Recorder *recorder) {
  Device *device = recorder->device;
  if (device_is_forked(device)) return;
  device_lock(device);
  values_release(&recorder->placeholders);
  values_release(&recorder->kept);
  map_destroy(&recorder->rehearsed, release_value);
  for (int i = 0; i < recorder->geometries.count; i++) geometry_release(recorder->geometries.items[i]);
  device_unlock(device);
  VECTOR_FREE(recorder->geometries);
  VECTOR_FREE(recorder->borrowed);
  free(recorder);
}

// Takes the geometry.
static Storage *add_placeholder(Recorder *recorder, Geometry *geometry) {
  Value *value = recorder_new_placeholder(recorder, geometry);
  return storage_create_holding(value_retain(value), geometry_retain(geometry), recorder->id);
}

Error *recorder_add_placeholder(Recorder *recorder, const View *view, Storage **out) {
  if (view->rank > MAX_RANK || !view_is_dense(view))
    return error_create(ERR_VALUE, "a placeholder must be dense, with at most %d dimensions", MAX_RANK);
  Device *device = recorder->device;
  TRY(device_enter(device));
  Error *error =
      memory_check_tensor(&(Scope){device, .recorder = recorder}, view_numel(view) * dtype_size(view->dtype));
  if (!error) *out = add_placeholder(recorder, geometry_create(view));
  device_unlock(device);
  return error;
}

// An unwritten storage has none until it is first used.
static Geometry *geometry_of(const Storage *storage) {
  return storage->geometry ? geometry_retain(storage->geometry) : geometry_create_flat(DTYPE_U8, storage->bytes);
}

Error *recorder_mirror(Recorder *recorder, Storage *like, Storage **out, const View **view) {
  TRY(device_enter(recorder->device));
  *out = add_placeholder(recorder, geometry_of(like));
  *view = &(*out)->geometry->view;
  device_unlock(recorder->device);
  return NULL;
}

static Error *read_whole(const Scope *scope, Tensor whole, ValueVector *values) {
  Value *value;
  TRY(record_read(scope, &whole, &value));
  VECTOR_PUSH(*values, value);
  return NULL;
}

static Error *read_outputs(const Scope *scope, Storage *const *placeholders, int result_count, Storage *const *results,
                           Recording *recording, ValueVector *outputs) {
  const Recorder *recorder = scope->recorder;
  for (int i = 0; i < result_count; i++) {
    VECTOR_PUSH(recording->results, (RecordedResult){geometry_of(results[i])});
    TRY(read_whole(scope, (Tensor){results[i], recording->results.items[i].geometry->view}, outputs));
  }
  for (int i = 0; i < recorder->placeholders.count; i++) {
    Geometry *geometry = geometry_retain(recorder->geometries.items[i]);
    bool is_changed = placeholders[i]->value != recorder->placeholders.items[i];
    Tensor whole = {placeholders[i], geometry->view};
    bool has_bytes = tensor_has_any_bytes(&whole);
    VECTOR_PUSH(recording->parameters, (Parameter){geometry, .is_changed = is_changed, .changes_to_bytes = has_bytes});
    if (is_changed) TRY(read_whole(scope, has_bytes ? tensor_as_bytes(whole) : whole, outputs));
  }
  return NULL;
}

// Makes one plan of the nodes, with a result for each distinct output that they compute. Sets each computed output's
// item of operands to its result.
static Plan *merge_nodes(Subgraph *inner, const ValueVector *outputs, int64_t recorder, CallOptions options,
                         int *operands) {
  int *result_of = mem_zeroed((size_t)inner->block.result_count * sizeof(int));  // plus one
  VECTOR(Geometry *) geometries = {0};
  for (int i = 0; i < outputs->count; i++) {
    Value *value = outputs->items[i];
    if (!value->node || value->node->recorder != recorder) continue;
    if (!result_of[value->index]) {
      subgraph_add_output(inner, value);
      VECTOR_PUSH(geometries, value->node->plan->results[value->result].geometry);
      result_of[value->index] = geometries.count;
    }
    operands[i] = result_of[value->index] - 1;
  }
  Composite call = {COMPOSITE_CALL, .blocks = {inner->block}, options};
  Plan *plan = composite_plan_create(&call, geometries.count, geometries.items);
  VECTOR_FREE(geometries);
  free(result_of);
  return plan;
}

static void fill_block(const Recorder *recorder, const ValueVector *outputs, CallOptions options,
                       Recording *recording) {
  Block *block = &recording->block;
  for (int i = 0; i < outputs->count; i++) VECTOR_PUSH(block->outputs, -1);
  NodeVector nodes = {0};
  Subgraph inner = {0}, outer = {0};
  nodes_needed_for(recorder->device, outputs->count, outputs->items, recorder->id, &nodes);
  subgraph_fill(recorder->device, &inner, 0, NULL, &nodes);
  if (nodes.count) {
    VECTOR_PUSH(block->plans, merge_nodes(&inner, outputs, recorder->id, options, block->outputs.items));
    block->result_count = block->plans.items[0]->result_count;
  }
  for (int i = 0; i < inner.block.numbers.count; i++)
    if (inner.block.numbers.items[i].role != NUMBER_LITERAL) VECTOR_PUSH(block->numbers, inner.block.numbers.items[i]);

  // This numbers the placeholders, and after them whatever else is met.
  subgraph_fill(recorder->device, &outer, recorder->placeholders.count, recorder->placeholders.items, &(NodeVector){0});
  for (int i = 0; i < inner.inputs.count; i++)
    VECTOR_PUSH(block->operands, subgraph_operand_for(&outer, inner.inputs.items[i]));
  for (int i = 0; i < outputs->count; i++)
    if (block->outputs.items[i] < 0) block->outputs.items[i] = subgraph_operand_for(&outer, outputs->items[i]);
  block->input_count = outer.inputs.count;
  for (int i = recorder->placeholders.count; i < outer.inputs.count; i++)
    VECTOR_PUSH(recording->captures, value_retain(outer.inputs.items[i]));
  VECTOR_FREE(nodes);
  subgraph_destroy(&inner);
  subgraph_destroy(&outer);
}

static void mark_used(Recording *recording, int count, const int *operands) {
  for (int i = 0; i < count; i++) {
    int input = -1 - operands[i];
    if (input >= 0 && input < recording->parameters.count) recording->parameters.items[input].is_used = true;
  }
}

Error *recorder_make_recording(const Scope *scope, Storage *const *placeholders, int result_count,
                               Storage *const *results, CallOptions options, Recording **out) {
  Recording *recording = *out = mem_copy(&(Recording){scope->device}, sizeof *recording);
  ValueVector outputs = {0};
  Error *error = read_outputs(scope, placeholders, result_count, results, recording, &outputs);
  if (!error) {
    const ValueVector *kept = &scope->recorder->kept;
    for (int i = 0; i < kept->count; i++) VECTOR_PUSH(outputs, value_retain(kept->items[i]));
    fill_block(scope->recorder, &outputs, options, recording);
    recording->block.outputs.count -= kept->count;
    mark_used(recording, recording->block.operands.count, recording->block.operands.items);
    mark_used(recording, recording->block.outputs.count, recording->block.outputs.items);
  }
  values_release(&outputs);
  if (!error) return NULL;
  recording_free(recording);
  *out = NULL;
  return error;
}

Error *recorder_finish(const Scope *scope, Storage *const *placeholders, int result_count, Storage *const *results,
                       CallOptions options, Recording **out) {
  TRY(device_enter(scope->device));
  Error *error = recorder_make_recording(scope, placeholders, result_count, results, options, out);
  device_unlock(scope->device);
  return error;
}
