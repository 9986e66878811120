// print.c: a recording as a StableHLO module that stands by itself, for export and for offline compiles.
#include "graph/capture/recording.h"
#include "graph/capture/recording_data.h"
#include "graph/compile/observe.h"
#include "graph/compile/program.h"
#include "graph/compile/target.h"
#include "graph/core/storage.h"
#include "graph/exec/enter.h"

static Geometry *geometry_for(const Value *value) {
  if (value->node) {
    const View *view = &value->node->plan->results[value->result].geometry->view;
    return geometry_create_row_major(view->dtype, view->rank, view->sizes);
  }
  int64_t sizes[MAX_RANK];
  padded_shape_sizes(value->shape, sizes);
  return geometry_create_row_major(value->shape->dtype, value->shape->rank, sizes);
}

static Error *check_captures(const Recording *recording) {
  for (int i = 0; i < recording->captures.count; i++) {
    const Value *capture = recording->captures.items[i];
    if (capture->failure) return error_copy(capture->failure->error);
    if (capture->recorder)
      return error_create(ERR_RUNTIME, "this recording uses values of the one around it; print that one");
  }
  return NULL;
}

static bool has_dataless_captures(const Recording *recording) {
  Error *error = check_captures(recording);
  bool has_some = error;
  error_destroy(error);
  return has_some;
}

static void add_input(const Recording *recording, int input, bool donates, Subgraph *subgraph) {
  int capture = input - recording->parameters.count;
  Geometry *geometry = capture < 0 ? geometry_retain(recording->parameters.items[input].geometry)
                                   : geometry_for(recording->captures.items[capture]);
  VECTOR_PUSH(subgraph->inputs,
              value_create(recording->device, padded_shape_of_view(&geometry->view, NULL, NULL), NULL));
  VECTOR_PUSH(subgraph->donated, donates && capture < 0 && recording->parameters.items[input].is_changed);
  geometry_release(geometry);
}

// A cut takes the plan's own inputs and results, in its order.
static void wire_as_cut(const Recording *recording, Subgraph *subgraph) {
  Block *block = &subgraph->block;
  block->input_count = block->operands.count;
  for (int i = 0; i < block->operands.count; i++) {
    add_input(recording, -1 - block->operands.items[i], true, subgraph);
    block->operands.items[i] = -1 - i;
  }
  block->outputs.count = 0;
  for (int i = 0; i < block->result_count; i++) VECTOR_PUSH(block->outputs, i);
}

static Target target_for(const Device *device, PrintForm form, const OfflineTarget *chip) {
  if (form == PRINT_PLAIN) {
    // The module takes the tensors' own dtypes, whatever their buffers hold.
    Target plain = device->settings.target;
    plain.capabilities |= CAN_MOVE_NARROW | CAN_REDUCE_FLOATS;
    plain.takes_scalars = false;
    return plain;
  }
  if (form == PRINT_PORTABLE)
    return (Target){CAN_RUN_MOSAIC | CAN_COMMUNICATE | CAN_MOVE_NARROW | CAN_REDUCE_FLOATS,
                    .sparse_cores = device->settings.target.sparse_cores};
  Target target = target_of_chip(device->settings.target, chip);
  target.emulates_precision = false;
  target.prints_sites = form == PRINT_LOCATED;
  return target;
}

static Error *print(const Recording *recording, PrintForm form, const OfflineTarget *chip, Text *stablehlo) {
  if (form != PRINT_LAUNCHED) TRY(check_captures(recording));
  if (form == PRINT_LAUNCHED && (!recording->block.plans.count || has_dataless_captures(recording))) return NULL;
  Subgraph subgraph = {block_retain_copy(&recording->block)};
  if (form == PRINT_FOR_TPU || form == PRINT_LOCATED || form == PRINT_LAUNCHED) subgraph.orders = ORDERS_WITHIN;
  if (form == PRINT_LAUNCHED && !recording_device_count(recording)) subgraph.orders = ORDERS_OF_OUTPUTS;
  if (form == PRINT_LAUNCHED) wire_as_cut(recording, &subgraph);
  for (int i = 0; form != PRINT_LAUNCHED && i < recording->block.input_count; i++)
    add_input(recording, i, form == PRINT_FOR_TPU || form == PRINT_LOCATED, &subgraph);
  Program *program;
  // There is no history to go by, so only the offsets that differ between ranks may vary.
  ProgramObservation observation = {.must_be_unpadded = true};
  const VaryingSizes *varying =
      form == PRINT_PORTABLE ? NULL : subgraph_varying_sizes(recording->device, &subgraph, observation, &(Origin){0});
  Error *error = program_lower(&subgraph, varying, NULL, (Fingerprint){0}, target_for(recording->device, form, chip),
                               &program, stablehlo);
  block_release(&subgraph.block);
  values_release(&subgraph.inputs);
  VECTOR_FREE(subgraph.donated);
  TRY(error);
  bool needs_scalars = program->binding_count > 0;
  program_release(program);
  if (form != PRINT_PORTABLE || !needs_scalars) return NULL;
  text_destroy(stablehlo);
  return error_create(ERR_RUNTIME,
                      "the function draws random numbers, which a module that stands by itself cannot; for dropout, "
                      "call model.eval() first");
}

Error *recording_print(const Recording *recording, PrintForm form, const char *target, Text *stablehlo) {
  const OfflineTarget *chip = NULL;
  if (target) TRY(offline_target_find(target, &chip));
  TRY(device_enter(recording->device));
  Error *error = print(recording, form, chip, stablehlo);
  device_unlock(recording->device);
  return error;
}

Error *recording_captures(const Recording *recording, Results *results) {
  TRY(device_enter(recording->device));
  Error *error = check_captures(recording);
  for (int i = 0; !error && i < recording->captures.count; i++) {
    Value *capture = value_retain(recording->captures.items[i]);
    Geometry *geometry = geometry_for(capture);
    VECTOR_PUSH(*results, (Result){storage_create_holding(capture, geometry, 0), &geometry->view});
  }
  device_unlock(recording->device);
  return error;
}
