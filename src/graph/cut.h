// cut.h: turns pending nodes into a queued launch. Needs the graph's lock, and keeps it.
//
// A cut cannot fail: if there is no program for it, its outputs fail, and so does whatever reads them.
#pragma once

#include "graph/program.h"

// The nodes whose sequence number is below the boundary.
void cut_before(int64_t boundary, const Scope *scope, CutReason reason);
// The nodes that the value needs.
void cut_for(Value *value, const Scope *scope, CutReason reason);
// Cuts nothing, but finds or starts the program that cutting every node would launch. Sets *out to NULL if there would
// be none. The caller releases it.
MUST_USE Error *cut_prepare(const Scope *scope, CutReason reason, Program **out);
