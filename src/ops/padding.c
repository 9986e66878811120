// padding.c: ops that add a border to a tensor.
#include "ops/args.h"

// constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor
static Val lower_constant_pad(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0), fill = arg_scalar(args, 2, val_dtype(x));
  Shape amounts = arg_sizes(args, 1);
  REQUIRE(b, amounts.rank % 2 == 0, "Length of pad must be even but instead it equals %d", amounts.rank);
  REQUIRE(b, amounts.rank / 2 <= val_rank(x), "Pad length is %d while the input has %d dimensions.", amounts.rank,
          val_rank(x));
  for (int i = 0; i < amounts.rank; i += 2) {
    int dim = val_rank(x) - 1 - i / 2;
    Size before = amounts.dims[i], after = amounts.dims[i + 1], zero = size_const(b, 0);
    Size cropped = size_sub(b, zero, size_add(b, size_min(b, before, zero), size_min(b, after, zero)));
    REQUIRE(b, size_le(b, cropped, val_size(b, x, dim)), "negative padding removes more than all of dimension %d", dim);
    x = v_pad(b, x, dim, before, after, fill);
  }
  return result_in_format_of(args, x, 0);
}

const OpDef padding_ops[] = {
    {"constant_pad_nd", lower_constant_pad},
    {0},
};
