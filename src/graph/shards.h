// shards.h: keeps a program with collectives the same on ranks that each slice out their own part of a tensor.
#pragma once

#include "graph/program.h"

// Leaves open the offset of each slice that is one of as many equal parts as one of the subgraph's groups has members.
// Every rank finds the same slices without asking the others. NULL if there is none. Valid until the next call, and
// needs the graph's lock.
const Generality *shards_generalize(const Subgraph *subgraph);
