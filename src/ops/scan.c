// scan.c: running reductions along a dimension.
#include "ops/args.h"

// cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor
static Val lower_cumsum(Builder *b, Args *args) {
  DType dtype = arg_dtype_or(args, 2, dtype_is_integral(arg_dtype(args, 0)) ? DTYPE_I64 : arg_dtype(args, 0));
  Val x = v_widen(b, arg_as(args, 0, dtype));
  return v_cast(b, v_scan(b, x, arg_dim(args, 1, val_rank(x)), COMBINE_SUM), dtype);
}

const OpDef scan_ops[] = {
    {"cumsum", lower_cumsum, .flags = DTYPE_FROM_OUT},
    {0},
};
