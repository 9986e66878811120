// history.h: guesses which sizes vary, from what has been seen. A wrong guess costs a compile or some padding, never a
// result. Needs the graph's lock.
//
// Padding starts where a size is born: in an upload, a factory, a slice, or a sequence that grows. It then spreads
// with the buffers. An unpadded buffer is never padded afterwards, as that would itself take a program for each size.
#pragma once

#include "graph/program.h"

// For a subgraph that has no program. group identifies its structure and its unpadded sizes. Returns NULL if its
// program should be for these sizes alone. The result is valid until the next call.
const Generality *history_generalize(const Subgraph *subgraph, Fingerprint group);
// For each launch of a general program: whether its sizes have stayed the same long enough to earn a program of their
// own.
bool history_is_steady(const Subgraph *subgraph, const Program *program, Fingerprint sizes);

// The dimensions that an upload of this shape should pad. Sets *birthplace for its value.
DimSet history_pad_upload(const View *view, uint8_t *birthplace);

// Tensors of many sizes that are made from nothing may be batches, or a model's weights. Batches die in between. So
// such a value names its birthplace, which is never 0, and reports there when it dies.
uint8_t history_birthplace(Fingerprint group);
void history_note_death(uint8_t birthplace);

void history_clear(void);
