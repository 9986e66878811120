// program_cache.h: the programs that a device holds in memory, found by their subgraph. This is tier 1 of the caches.
//
// A hit costs a few hashes and no lowering. A program for one set of sizes is filed under all of them. One that serves
// many is filed under its buffers' extents, beside any others for those extents, and the first is taken whose guards
// hold and whose extents the size policy still wants. On a miss the size policy is asked, the subgraph is lowered, and
// its text goes to src/cache to be compiled.
#pragma once

#include "graph/compile/program.h"

typedef struct ProgramCache ProgramCache;
ProgramCache *program_cache_create(void);
void program_cache_destroy(Device *device);
void program_cache_clear(Device *device);

typedef struct {
  const CompileOptions *options;
  CutReason reason;
  // Tells whether the caller can do without the subgraph's program until it has compiled. NULL means no.
  bool (*can_bypass)(const Subgraph *subgraph);
  bool must_be_unpadded;  // of its outputs
  bool is_step;           // the programs of its parts, which stand in for it meanwhile, serve varying sizes too
} ProgramRequest;

// Finds or lowers the subgraph's program, which may still be compiling. *out is valid until the next call.
MUST_USE Error *program_cache_get(Device *device, const Subgraph *subgraph, const ProgramRequest *request,
                                  BoundProgram *out);
