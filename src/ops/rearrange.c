// rearrange.c: ops that move or mask a tensor's elements by their positions.
#include "ops/args.h"

static Val triangle(Builder *b, Args *args, bool is_upper) {
  Val x = arg_tensor(args, 0);
  int rank = val_rank(x);
  REQUIRE(b, rank >= 2, "input tensor must have at least 2 dimensions");
  Shape plane = SHAPE(val_size(b, x, rank - 2), val_size(b, x, rank - 1));
  Size limit = size_const(b, INT32_MAX);
  Size diagonal = size_max(b, size_min(b, arg_size(args, 1), limit), size_const(b, -INT32_MAX));
  Val above = v_sub(b, v_iota(b, DTYPE_I32, plane, 1), v_iota(b, DTYPE_I32, plane, 0));
  return v_keep(b, (is_upper ? v_ge : v_le)(b, above, v_size(b, diagonal, DTYPE_I32)), x);
}

// tril(Tensor self, SymInt diagonal=0) -> Tensor
static Val lower_tril(Builder *b, Args *args) { return triangle(b, args, false); }

// triu(Tensor self, SymInt diagonal=0) -> Tensor
static Val lower_triu(Builder *b, Args *args) { return triangle(b, args, true); }

const OpDef rearrange_ops[] = {
    {"tril", lower_tril},
    {"triu", lower_triu},
    {0},
};
