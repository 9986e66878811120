// recording_print.c: a recording as a module that stands by itself.
#include "graph/program.h"
#include "graph/recorded.h"
#include "graph/state.h"

static Geometry *geometry_for(const Value *value) {
  if (value->node) {
    const View *view = &value->node->plan->results[value->result].geometry->view;
    return geometry_create_row_major(view->dtype, view->rank, view->sizes);
  }
  int64_t sizes[MAX_RANK];
  form_sizes(value->form, sizes);
  return geometry_create_row_major(value->form->dtype, value->form->rank, sizes);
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

// Takes the geometry.
static void add_input(Subgraph *subgraph, Geometry *geometry) {
  VECTOR_PUSH(subgraph->inputs, value_create(form_of_view(&geometry->view, 0, NULL), NULL));
  VECTOR_PUSH(subgraph->donated, false);
  geometry_release(geometry);
}

static Error *print(const Recording *recording, bool is_portable, Text *stablehlo) {
  TRY(check_captures(recording));
  Subgraph subgraph = {recording->block};
  for (int i = 0; i < recording->parameters.count; i++)
    add_input(&subgraph, geometry_retain(recording->parameters.items[i].geometry));
  for (int i = 0; i < recording->captures.count; i++) add_input(&subgraph, geometry_for(recording->captures.items[i]));
  Program *program;
  bool is_wasteful;
  Error *error =
      program_lower(&subgraph, NULL, is_portable ? (Target){0} : graph.target, &program, stablehlo, &is_wasteful);
  values_release(&subgraph.inputs);
  VECTOR_FREE(subgraph.donated);
  TRY(error);
  bool needs_scalars = program->binding_count > 0;
  program_release(program);
  if (!is_portable || !needs_scalars) return NULL;
  text_destroy(stablehlo);
  return error_create(ERR_RUNTIME,
                      "the function draws random numbers, which a module that stands by itself cannot; for dropout, "
                      "call model.eval() first");
}

Error *recording_print(const Recording *recording, bool is_portable, Text *stablehlo) {
  TRY(graph_enter());
  Error *error = print(recording, is_portable, stablehlo);
  graph_leave();
  return error;
}

Error *recording_captures(const Recording *recording, Results *results) {
  TRY(graph_enter());
  Error *error = check_captures(recording);
  for (int i = 0; !error && i < recording->captures.count; i++) {
    Value *capture = value_retain(recording->captures.items[i]);
    Geometry *geometry = geometry_for(capture);
    VECTOR_PUSH(*results, (Result){storage_create_holding(capture, geometry, 0), &geometry->view});
  }
  graph_leave();
  return error;
}
