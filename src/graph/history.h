// history.h: guesses which sizes vary, from what has been seen. A wrong guess costs a compile or some padding, never a
// result. Needs the graph's lock.
//
// Padding starts where a size is born: in an upload, a factory, a slice, or a sequence that grows. It then spreads
// with the buffers. Eager ops never pad an unpadded buffer, as that would itself take a program for each size.
#pragma once

#include "graph/program.h"

// For a subgraph that has no program. group identifies its structure and its unpadded sizes. Returns NULL if its
// program should be for these sizes alone. The result is valid until the next call.
const Generality *history_generalize(const Subgraph *subgraph, Fingerprint group);
// For each launch of a general program: whether its sizes have stayed the same long enough to earn a program of their
// own.
bool history_is_steady(const Subgraph *subgraph, const Program *program, Fingerprint sizes);

// The same for each call of a compiled graph, whose inputs then need no padding.
bool history_call_is_steady(const Plan *plan, Fingerprint sizes);

void history_clear(void);
