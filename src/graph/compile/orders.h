// orders.h: decides which inputs of a cut are first moved into the order of dimensions that its program wants.
//
// nn.Linear keeps its weight as [out, in] and always reads it transposed, so each product would repack it. Such a
// weight is transposed once, before the first program that reads it is compiled, and its updates keep that order. A
// move costs a launch, so it is for what is sure to be read again: a module's parameter, or a tensor that many launches
// have read already. The first product decides, since a backward pass wants the opposite of its forward pass. An
// optimizer's state follows its weight, in the first program that updates both.
#pragma once

#include "base/map.h"
#include "graph/compile/program.h"

typedef struct {
  Value *value;  // held
  WantedOrder to;
} Move;
typedef VECTOR(Move) Moves;

// What programs want of their inputs, by their structure. It starts as all zeros.
typedef struct {
  Map wanted;
  VECTOR(int) movable;
} OrderCache;
void order_cache_clear(OrderCache *cache);

// Appends the moves for a sealed subgraph, and counts it as a launch that reads its inputs.
void orders_choose_moves(OrderCache *cache, const Subgraph *subgraph, Target target, Moves *moves);
