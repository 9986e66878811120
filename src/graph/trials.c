#include "graph/trials.h"

#include "graph/queue.h"
#include "graph/state.h"
#include "ops/trial.h"

static Error *run_and_read(Executable *executable, bool *agrees) {
  DeviceBuffer *result;
  Completion *done;
  TRY(loaded_program_run(executable_program(executable), NULL, 0, &result, &done));
  Error *error = completion_result(done);
  if (!error) error = buffer_download(result, 0, agrees, sizeof *agrees);
  completion_destroy(done);
  buffer_destroy(result);
  return error;
}

static Error *run(const Scope *scope, Trial *trial) {
  Text stablehlo = {0};
  TRY(trial_print(trial, graph.target, &stablehlo));
  Executable *executable = executable_request(&stablehlo, scope->options, PRIORITY_AWAITED);
  Error *error = graph_wait_for_compile(executable);
  bool is_at_fault = error && error->kind != ERR_INTERRUPTED;
  if (!error) error = queue_wait_for_device();
  if (!error) {
    bool agrees = false;
    graph_begin_transfer();
    error = run_and_read(executable, &agrees);
    graph_end_transfer();
    if (!error && !agrees) error = error_create(ERR_RUNTIME, "its results differ from the portable form's");
    is_at_fault = error && error->kind != ERR_OUT_OF_MEMORY;
  }
  executable_release(executable);
  if (error && !is_at_fault) return error;
  trial_settle(trial, error ? error->message : NULL);
  error_destroy(error);
  return NULL;
}

Error *trials_run(const Scope *scope) {
  for (Trial *trial; (trial = trial_find_unsettled());) TRY(run(scope, trial));
  return NULL;
}
