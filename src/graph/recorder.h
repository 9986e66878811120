// recorder.h: private recorders, which turn a function's ops into a recording instead of a launch.
//
// While a recorder is the scope's, nodes belong to it and are never cut. Its placeholders stand for the function's
// arguments. Tensors from outside may be read, and are captured with the values that they have then. Recorders nest.
#pragma once

#include "base/text.h"
#include "graph/graph.h"

typedef struct Recording Recording;

// parent is the recorder in force, or NULL. It outlives the new one.
Recorder *recorder_create(Recorder *parent);
void recorder_destroy(Recorder *recorder);

// A storage for a dense tensor that has no data. The caller destroys it.
MUST_USE Error *recorder_add_placeholder(Recorder *recorder, const View *view, Storage **out);
// The scope's recorder yields what it takes to compute the outputs.
MUST_USE Error *recorder_finish(const Scope *scope, int output_count, const Tensor *outputs, Recording **out);

void recording_destroy(Recording *recording);
// Records the same ops on inputs that have the placeholders' sizes and dtypes, and sets the outputs to the results.
// Outside a recorder they are launched as one program. Each random op takes a new key from next_key.
MUST_USE Error *recording_run(const Scope *scope, const Recording *recording, int input_count, const Tensor *inputs,
                              const Tensor *outputs, uint64_t (*next_key)(void));
// The program, whose parameters are the placeholders, the captured tensors and the run-time scalars.
MUST_USE Error *recording_print(const Scope *scope, Recording *recording, Text *stablehlo);
