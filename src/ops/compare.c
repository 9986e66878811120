// compare.c: pointwise ops that compare or choose.
#include "ops/args.h"

// where.self(Tensor condition, Tensor self, Tensor other) -> Tensor
static Val lower_where(Builder *b, Args *args) {
  REQUIRE(b, dtype_in(arg_dtype(args, 0), BOOLS | DTYPE_BIT(DTYPE_U8)),
          "expected condition to be a boolean tensor, but got a tensor with dtype %s", dtype_name(arg_dtype(args, 0)));
  DType dtype = args_result_type(args, 1U << 1 | 1U << 2);
  return v_select(b, arg_tensor(args, 0), arg_as(args, 1, dtype), arg_as(args, 2, dtype));
}

// masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor
static Val lower_masked_fill(Builder *b, Args *args) {
  REQUIRE(b, arg_dtype(args, 1) == DTYPE_BOOL, "only supports boolean masks, but got mask with dtype %s",
          dtype_name(arg_dtype(args, 1)));
  Val value = arg_scalar(args, 2, arg_dtype(args, 0));
  REQUIRE(b, val_rank(value) == 0, "only supports a 0-dimensional value tensor, but got tensor with %d dimension(s).",
          val_rank(value));
  return v_select(b, arg_tensor(args, 1), value, arg_tensor(args, 0));
}

// clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
static Val lower_clamp(Builder *b, Args *args) {
  REQUIRE(b, arg_given(args, 1) || arg_given(args, 2), "At least one of 'min' or 'max' must not be None");
  Operands in = args_operands(args, 3);
  Val raised = in.y ? v_max(b, in.x, in.y) : in.x;
  return in.z ? v_min(b, raised, in.z) : raised;
}

const OpDef compare_ops[] = {
    {"eq.Tensor|Scalar", .flags = EXACT, .binary = v_eq},
    {"ne.Tensor|Scalar", .flags = EXACT, .binary = v_ne},
    {"lt.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_lt},
    {"le.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_le},
    {"gt.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_gt},
    {"ge.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_ge},
    {"isnan", .flags = EXACT, .unary = v_is_nan},
    {"where.self", lower_where, .flags = POINTWISE},
    {"masked_fill.Scalar|Tensor", lower_masked_fill},
    {"clamp.default|Tensor", lower_clamp, BOOLS | REALS, POINTWISE | EXACT},
    {0},
};
