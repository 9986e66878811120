// enqueue.h: finds the program of a sealed subgraph, and queues its launch.
#pragma once

#include "graph/compile/program_cache.h"
#include "graph/exec/launch.h"

Failure *subgraph_failed_input(const Subgraph *subgraph);

// The launch takes the nodes, which are the subgraph's or none, and computes the outputs. Otherwise this returns false,
// with *failure set if there is no program. If there is, the request has let it be bypassed while it compiles.
bool enqueue(Device *device, const Subgraph *subgraph, const NodeVector *cut, const ValueVector *outputs,
             const ProgramRequest *request, Failure *cause, Failure **failure);
