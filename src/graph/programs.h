// programs.h: tier 1, the programs of this process, found by their subgraph. Needs the graph's lock.
//
// A program for one set of sizes is filed under all of them. A general one is filed under its buffers' extents, beside
// the other variants for those extents, and the first whose guards hold is taken.
#pragma once

#include "graph/program.h"

typedef struct {
  const CompileOptions *options;
  CutReason reason;
  // Tells whether the caller can do without the subgraph's program until it has compiled. NULL means no.
  bool (*can_bypass)(const Subgraph *subgraph);
  bool is_fixed;  // its outputs must have no padding
} Request;

// Finds or lowers the subgraph's program, which may still be compiling. *out is valid until the next call.
MUST_USE Error *programs_find(const Subgraph *subgraph, const Request *request, Instance *out);
void programs_clear(void);
