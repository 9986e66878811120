// programs.h: tier 1, the programs of this process, found by their subgraph. Needs the graph's lock.
//
// A program for one set of sizes is filed under all of them. A general one is filed under its buffers' extents, beside
// the other variants for those extents, and the first whose guards hold is taken.
#pragma once

#include "graph/program.h"

// Finds or lowers the subgraph's program, which may still be compiling. *out is valid until the next call.
MUST_USE Error *programs_find(const Subgraph *subgraph, const CompileOptions *options, CutReason reason, Instance *out);
void programs_clear(void);
