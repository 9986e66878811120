// foreign.h: calls from a program on the host back into this process.
#pragma once

#include "base/error.h"

// Runs on any thread. It is given the call's first operand and result, and its one attribute.
typedef Error *(*ForeignFunction)(int index, const void *input, void *output);

// Once for each process, after the runtime has started on the host and before any program names the function.
MUST_USE Error *foreign_register(const char *name, ForeignFunction function);
