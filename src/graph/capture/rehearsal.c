#include "graph/capture/rehearsal.h"

#include "graph/capture/recording_data.h"
#include "graph/compile/observe.h"
#include "graph/compile/orders.h"
#include "graph/compile/target.h"
#include "graph/core/storage.h"
#include "graph/exec/enter.h"

static Fingerprint key_of(const Storage *storage) {
  return fingerprint_of_ints(&(int64_t){(int64_t)storage->address}, 1);
}

static Value *stand_in_for(Recorder *recorder, const Storage *storage, const Geometry *geometry) {
  Value *value = map_get(&recorder->rehearsed, key_of(storage));
  if (value) return value;
  value = value_create(recorder->device, padded_shape_of_view(&geometry->view, NULL, NULL), NULL);
  value->order.is_parameter = storage->is_parameter;
  map_put(&recorder->rehearsed, key_of(storage), value);
  return value;
}

static Value *row_major_like(const Value *value) {
  Geometry *geometry = value_row_major_geometry(value);
  Value *like = value_create(value->device, padded_shape_of_view(&geometry->view, NULL, NULL), NULL);
  geometry_release(geometry);
  return like;
}

// A cut takes the plan's own inputs and results, in its order.
static void wire_as_cut(Recorder *recorder, const Recording *recording, const Tensor *arguments, Subgraph *subgraph) {
  Block *block = &subgraph->block;
  block->input_count = block->operands.count;
  for (int i = 0; i < block->operands.count; i++) {
    int input = -1 - block->operands.items[i], capture = input - recording->parameters.count;
    const Parameter *parameter = capture < 0 ? &recording->parameters.items[input] : NULL;
    VECTOR_PUSH(subgraph->inputs,
                parameter ? value_retain(stand_in_for(recorder, arguments[input].storage, parameter->geometry))
                          : row_major_like(recording->captures.items[capture]));
    VECTOR_PUSH(subgraph->donated, parameter && parameter->is_changed);
    block->operands.items[i] = -1 - i;
  }
  block->outputs.count = 0;
  for (int i = 0; i < block->result_count; i++) VECTOR_PUSH(block->outputs, i);
}

static Error *lower(Device *device, const Subgraph *subgraph, Target target, Texts *texts, Program **out) {
  // There is no history to go by, so only the offsets that differ between ranks may vary.
  const VaryingSizes *varying =
      subgraph_varying_sizes(device, subgraph, (ProgramObservation){.must_be_unpadded = true}, &(Origin){0});
  Text text = {0};
  TRY(program_lower(subgraph, varying, NULL, (Fingerprint){0}, target, out, &text));
  VECTOR_PUSH(*texts, text);
  return NULL;
}

static Error *rehearse_move(const Move *move, Target target, Texts *texts) {
  Subgraph copy = {.orders = ORDERS_WITHIN, .output_order = move->to.is_row_major ? NULL : move->to.order};
  copy.block.input_count = 1;
  VECTOR_PUSH(copy.block.outputs, -1);
  VECTOR_PUSH(copy.inputs, move->value);
  VECTOR_PUSH(copy.donated, false);
  Program *program;
  Error *error = lower(move->value->device, &copy, target, texts, &program);
  subgraph_destroy(&copy);
  TRY(error);
  value_set_shape(move->value, padded_shape_retain(program->output_shapes[0]));
  program_release(program);
  return NULL;
}

static Error *rehearse_moves(const Subgraph *subgraph, Target target, Texts *texts) {
  OrderCache cache = {0};
  Error *error = NULL;
  for (bool has_moved = true; has_moved && !error;) {
    Moves moves = {0};
    orders_choose_moves(&cache, subgraph, target, &moves);
    has_moved = moves.count;
    for (int i = 0; i < moves.count; i++) {
      if (!error) error = rehearse_move(&moves.items[i], target, texts);
      value_unhold(moves.items[i].value);
    }
    VECTOR_FREE(moves);
  }
  order_cache_clear(&cache);
  return error;
}

static void note_results(Recorder *recorder, const Recording *recording, const Program *program,
                         Storage *const *results) {
  for (int i = 0; i < recording->results.count; i++) {
    int result = recording->block.outputs.items[i];
    if (result < 0) continue;
    Value *value = stand_in_for(recorder, results[i], recording->results.items[i].geometry);
    value_set_shape(value, padded_shape_retain(program->output_shapes[result]));
  }
}

static Error *rehearse(Recorder *recorder, const Recording *recording, const Tensor *arguments, Storage *const *results,
                       Target target, Texts *texts) {
  for (int i = 0; i < recording->captures.count; i++)
    if (recording->captures.items[i]->failure || recording->captures.items[i]->recorder) return NULL;
  bool is_shared = recording_device_count(recording);
  Subgraph subgraph = {block_retain_copy(&recording->block), .orders = is_shared ? ORDERS_WITHIN : ORDERS_OF_OUTPUTS};
  wire_as_cut(recorder, recording, arguments, &subgraph);
  Program *program;
  Error *error = is_shared ? NULL : rehearse_moves(&subgraph, target, texts);
  if (!error) error = lower(recorder->device, &subgraph, target, texts, &program);
  block_release(&subgraph.block);
  values_release(&subgraph.inputs);
  VECTOR_FREE(subgraph.donated);
  TRY(error);
  note_results(recorder, recording, program, results);
  program_release(program);
  return NULL;
}

Error *recording_rehearse(const Scope *scope, const Recording *recording, const Tensor *arguments,
                          Storage *const *results, const char *target, Texts *texts) {
  if (!recording->block.plans.count || !scope->recorder) return NULL;
  const OfflineTarget *chip = NULL;
  if (target) TRY(offline_target_find(target, &chip));
  TRY(device_enter(scope->device));
  Error *error = rehearse(scope->recorder, recording, arguments, results,
                          target_ahead(scope->device->settings.target, chip), texts);
  device_unlock(scope->device);
  return error;
}
