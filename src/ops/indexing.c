// indexing.c: reading a tensor at given indices.
#include "ops/args.h"

// index_select(Tensor self, int dim, Tensor index) -> Tensor
static Val lower_index_select(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0), index = arg_tensor(args, 2);
  int dim = arg_dim(args, 1, val_rank(x));
  REQUIRE_OR(ERR_INDEX, b, val_rank(index) <= 1, "Index is supposed to be a vector");
  REQUIRE(b, val_dtype(index) == DTYPE_I64 || val_dtype(index) == DTYPE_I32, "Expected dtype int32 or int64 for index");
  index = v_checked_index(b, v_flatten(b, index), val_size(b, x, dim), false, ERR_INDEX);
  if (val_rank(x) > 0) return v_take(b, x, dim, index);
  REQUIRE(b, size_is(b, val_size(b, index, 0), 1), "Index to scalar can have only 1 value");
  return x;
}

const OpDef indexing_ops[] = {
    {"index_select", lower_index_select},
    {0},
};
