// reduction.h: reductions that other families build on.
#pragma once

#include "ops/args.h"

// The norm of x over dims, which are dropped, in x's real compute dtype. Its order is the number at the index; None
// is 2.
Val vector_norm(Builder *b, Args *args, int order_index, Val x, DimSet dims);
// x with each part over dims scaled down, if need be, so that its norm is at most the number at limit_index.
Val limit_norms(Builder *b, Args *args, int order_index, int limit_index, Val x, DimSet dims);
