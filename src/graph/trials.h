// trials.h: runs the kernels' trials (ops/trial.h) on the device, apart from the user's launches and their errors.
#pragma once

#include "graph/graph.h"

// Needs the lock, which it releases while it waits. A kernel's failure is no error.
MUST_USE Error *trials_run(const Scope *scope);
