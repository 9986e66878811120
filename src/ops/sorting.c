// sorting.c: sorting and searching.
#include "ops/args.h"

// isin.Tensor_Tensor(Tensor elements, Tensor test_elements, *, bool assume_unique=False, bool invert=False) -> Tensor
static Val lower_isin(Builder *b, Args *args) {
  for (int i = 0; i < 2; i++)
    REQUIRE(b, dtype_in(arg_dtype(args, i), REALS), "Unsupported input type %s", dtype_name(arg_dtype(args, i)));
  DType dtype = args_result_type(args, 1U << 0 | 1U << 1);
  Val x = arg_as(args, 0, dtype), candidates = v_flatten(b, arg_as(args, 1, dtype));
  int last = val_rank(x);
  Val found = v_reduce(b, v_eq(b, v_unsqueeze(b, x, last), candidates), DIM_BIT(last), COMBINE_MAX);
  return arg_bool(args, 3) ? v_not(b, found) : found;
}

const OpDef sorting_ops[] = {
    {"isin.Tensor_Tensor|Tensor_Scalar|Scalar_Tensor", lower_isin},
    {0},
};
