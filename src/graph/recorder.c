#include "graph/recorder.h"

#include <stdatomic.h>
#include <string.h>

#include "graph/policy.h"
#include "graph/program.h"
#include "graph/record.h"
#include "graph/state.h"

struct Recorder {
  int64_t id;
  Recorder *parent;
  ValueVector placeholders;
};

// It owns a reference to each of its subgraph's plans and inputs.
struct Recording {
  Subgraph subgraph;
  int placeholder_count;
};

int64_t recorder_id(const Recorder *recorder) { return recorder ? recorder->id : 0; }

bool recorder_sees(const Recorder *recorder, int64_t id) {
  while (recorder && recorder->id != id) recorder = recorder->parent;
  return recorder || id == 0;
}

Recorder *recorder_create(Recorder *parent) {
  static _Atomic int64_t last_id;
  return mem_copy(&(Recorder){atomic_fetch_add(&last_id, 1) + 1, parent}, sizeof(Recorder));
}

static void release_values(ValueVector *values) {
  for (int i = 0; i < values->count; i++) value_release(values->items[i]);
  VECTOR_FREE(*values);
}

void recorder_destroy(Recorder *recorder) {
  if (graph_is_forked()) return;
  graph_lock();
  release_values(&recorder->placeholders);
  graph_leave();
  free(recorder);
}

Error *recorder_add_placeholder(Recorder *recorder, const View *view, Storage **out) {
  if (view->rank > MAX_RANK || !view_is_dense(view))
    return error_create(ERR_VALUE, "a placeholder must be dense, with at most %d dimensions", MAX_RANK);
  TRY(graph_enter());
  Error *error = check_tensor_fits(&(Scope){.recorder = recorder}, view_numel(view) * dtype_size(view->dtype));
  if (!error) {
    Value *value = value_create(form_of_view(view, 0, NULL), NULL);
    value->recorder = recorder->id;
    VECTOR_PUSH(recorder->placeholders, value);
    *out = storage_create_holding(value_retain(value), geometry_create(view), recorder->id);
  }
  graph_leave();
  return error;
}

static Error *read_all(const Scope *scope, int count, const Tensor *tensors, ValueVector *values) {
  for (int i = 0; i < count; i++) {
    Value *value;
    TRY(record_read(scope, &tensors[i], &value));
    VECTOR_PUSH(*values, value);
  }
  return NULL;
}

static Recording *recording_create(const Recorder *recorder, const ValueVector *outputs) {
  Recording *recording = mem_zeroed(sizeof *recording);
  Subgraph *subgraph = &recording->subgraph;
  recording->placeholder_count = recorder->placeholders.count;
  NodeVector nodes = {0};
  nodes_needed_for(outputs->count, outputs->items, recorder->id, &nodes);
  subgraph_fill(subgraph, recorder->placeholders.count, recorder->placeholders.items, &nodes);
  VECTOR_FREE(nodes);
  for (int i = 0; i < outputs->count; i++) subgraph_add_output(subgraph, outputs->items[i]);
  subgraph_seal(subgraph, false);
  for (int i = 0; i < subgraph->plans.count; i++) plan_retain(subgraph->plans.items[i]);
  for (int i = 0; i < subgraph->inputs.count; i++) value_retain(subgraph->inputs.items[i]);
  return recording;
}

Error *recorder_finish(const Scope *scope, int output_count, const Tensor *outputs, Recording **out) {
  TRY(graph_enter());
  ValueVector values = {0};
  Error *error = read_all(scope, output_count, outputs, &values);
  if (!error) *out = recording_create(scope->recorder, &values);
  release_values(&values);
  graph_leave();
  return error;
}

void recording_destroy(Recording *recording) {
  if (graph_is_forked()) return;
  graph_lock();
  for (int i = 0; i < recording->subgraph.plans.count; i++) plan_release(recording->subgraph.plans.items[i]);
  release_values(&recording->subgraph.inputs);
  graph_leave();
  subgraph_destroy(&recording->subgraph);
  free(recording);
}

static Error *check_arguments(const Recording *recording, int count, const Tensor *inputs) {
  if (count != recording->placeholder_count)
    return error_create(ERR_TYPE, "the recording takes %d tensors, but got %d", recording->placeholder_count, count);
  for (int i = 0; i < count; i++) {
    const Form *form = recording->subgraph.inputs.items[i]->form;
    const View *view = &inputs[i].view;
    int64_t sizes[MAX_RANK];
    form_sizes(form, sizes);
    if (view->dtype != form->dtype || view->rank != form->rank ||
        memcmp(view->sizes, sizes, (size_t)view->rank * sizeof *sizes) != 0)
      return error_create(ERR_VALUE, "argument %d differs in shape or dtype from the one recorded; record it again", i);
  }
  return NULL;
}

static Value *operand_value(const ValueVector *inputs, const ValueVector *results, int operand) {
  return operand < 0 ? inputs->items[-1 - operand] : results->items[operand];
}

static void replay(const Scope *scope, const Subgraph *subgraph, const Number *numbers, const ValueVector *inputs,
                   ValueVector *results) {
  ValueVector operands = {0};
  const int *operand = subgraph->operands.items;
  for (int p = 0; p < subgraph->plans.count; p++) {
    Plan *plan = subgraph->plans.items[p];
    operands.count = 0;
    for (int i = 0; i < plan->input_count; i++) VECTOR_PUSH(operands, operand_value(inputs, results, *operand++));
    const Node *node = node_create(plan, operands.items, numbers, recorder_id(scope->recorder));
    for (int i = 0; i < plan->result_count; i++) VECTOR_PUSH(*results, node->results[i]);
    numbers += plan->number_count;
  }
  VECTOR_FREE(operands);
}

static Number *numbers_with_new_keys(const Subgraph *subgraph, uint64_t (*next_key)(void)) {
  Number *numbers = mem_copy(subgraph->numbers.items, (size_t)subgraph->numbers.count * sizeof(Number));
  for (int p = 0, end = 0; p < subgraph->plans.count; p++) {
    end += subgraph->plans.items[p]->number_count;
    if (subgraph->plans.items[p]->op->flags & RANDOM) numbers[end - 1].integer = (int64_t)next_key();
  }
  return numbers;
}

Error *recording_run(const Scope *scope, const Recording *recording, int input_count, const Tensor *inputs,
                     const Tensor *outputs, uint64_t (*next_key)(void)) {
  const Subgraph *subgraph = &recording->subgraph;
  TRY(check_arguments(recording, input_count, inputs));
  if (!scope->recorder) TRY(graph_flush(scope, CUT_RECORDING));
  Number *numbers = numbers_with_new_keys(subgraph, next_key);
  ValueVector values = {0}, results = {0};
  Error *error = graph_enter();
  if (!error) {
    error = read_all(scope, input_count, inputs, &values);
    for (int i = input_count; !error && i < subgraph->inputs.count; i++) {
      error = check_visible(scope, subgraph->inputs.items[i]);
      VECTOR_PUSH(values, value_retain(subgraph->inputs.items[i]));
    }
    if (!error) replay(scope, subgraph, numbers, &values, &results);
    for (int i = 0; !error && i < subgraph->outputs.count; i++)
      error = record_write(scope, &outputs[i], operand_value(&values, &results, subgraph->outputs.items[i]));
    release_values(&values);
    release_values(&results);
    graph_leave();
  }
  free(numbers);
  return error || scope->recorder ? error : graph_flush(scope, CUT_RECORDING);
}

static Error *print(const Subgraph *subgraph, Text *stablehlo) {
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const Value *input = subgraph->inputs.items[i];
    if (input->failure) return error_copy(input->failure->error);
    if (!input->form)
      return error_create(ERR_RUNTIME, "this recording uses values of the one around it; print that one");
  }
  Program *program;
  bool is_wasteful;
  TRY(program_lower(subgraph, NULL, &program, stablehlo, &is_wasteful));
  program_release(program);
  return NULL;
}

Error *recording_print(const Scope *scope, Recording *recording, Text *stablehlo) {
  // A captured value has a form only once it has been cut.
  TRY(graph_flush(scope, CUT_RECORDING));
  TRY(graph_enter());
  Error *error = print(&recording->subgraph, stablehlo);
  graph_leave();
  return error;
}
