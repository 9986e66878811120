// binary.c: pointwise arithmetic on two or three tensors.
#include "ops/args.h"

// x times the optional scalar at the index.
static Val scaled(Builder *b, Args *args, int index, Operands in, Val x) {
  if (!arg_given(args, index) || arg_equals(args, index, 1)) return x;
  return v_mul(b, arg_scalar(args, index, in.compute), x);
}

static Val times_alpha(Builder *b, Args *args, Operands in, Val x) {
  DType alpha = arg_dtype(args, 2);
  REQUIRE(b, alpha != DTYPE_BOOL || in.dtype == DTYPE_BOOL, "Boolean alpha only supported for Boolean results.");
  REQUIRE(b, !dtype_is_integral(in.dtype) || !dtype_in(alpha, INEXACT),
          "For integral input tensors, argument alpha must not be a floating point number.");
  REQUIRE(b, dtype_is_complex(in.dtype) || !dtype_is_complex(alpha),
          "For non-complex input tensors, argument alpha must not be a complex number.");
  return scaled(b, args, 2, in, x);
}

// add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_add(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  return operands_round(b, in, v_add(b, in.x, times_alpha(b, args, in, in.y)));
}

static Val subtract(Builder *b, Args *args, bool reversed) {
  REQUIRE(b, arg_dtype(args, 0) != DTYPE_BOOL && arg_dtype(args, 1) != DTYPE_BOOL,
          "Subtraction, the `-` operator, with a bool tensor is not supported. Use `^` or `~` instead.");
  Operands in = args_operands(args, 2);
  return operands_round(b, in, v_sub(b, reversed ? in.y : in.x, times_alpha(b, args, in, reversed ? in.x : in.y)));
}

// sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_sub(Builder *b, Args *args) { return subtract(b, args, false); }

// rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_rsub(Builder *b, Args *args) { return subtract(b, args, true); }

// pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor
static Val lower_pow(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  REQUIRE(b, !dtype_is_integral(in.dtype) || !arg_below(args, 1, 0),
          "Integers to negative integer powers are not allowed.");
  Val power;
  if (arg_equals(args, 1, 1))
    power = in.x;
  else if (arg_equals(args, 1, 2))
    power = v_square(b, in.x);
  else if (arg_equals(args, 1, 3))
    power = v_mul(b, v_square(b, in.x), in.x);
  else if (arg_equals(args, 1, 0.5))
    power = v_sqrt(b, in.x);
  else
    power = v_pow(b, in.x, in.y);
  return operands_round(b, in, power);
}

// addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
static Val lower_addcmul(Builder *b, Args *args) {
  Operands in = args_operands(args, 3);
  return operands_round(b, in, v_add(b, in.x, v_mul(b, v_mul(b, arg_scalar_or(args, 3, in.compute, 1), in.y), in.z)));
}

// addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
static Val lower_addcdiv(Builder *b, Args *args) {
  REQUIRE(b, !dtype_is_integral(arg_dtype(args, 1)) || !dtype_is_integral(arg_dtype(args, 2)),
          "Integer division with addcdiv is not supported; cast one of tensor1 and tensor2 to a float");
  Operands in = args_operands(args, 3);
  return operands_round(b, in, v_add(b, in.x, v_div(b, v_mul(b, arg_scalar_or(args, 3, in.compute, 1), in.y), in.z)));
}

// lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor
static Val lower_lerp(Builder *b, Args *args) {
  REQUIRE(b, arg_dtype(args, 0) == arg_dtype(args, 1), "expected dtype %s for `end` but got dtype %s",
          dtype_name(arg_dtype(args, 0)), dtype_name(arg_dtype(args, 1)));
  Operands in = args_operands(args, 3);
  // Measuring from the nearer end makes both ends exact.
  Val size = v_abs(b, in.z), near_start = v_lt(b, size, v_like(b, size, 0.5));
  Val step = v_mul(b, v_select(b, near_start, in.z, v_plus(b, in.z, -1)), v_sub(b, in.y, in.x));
  return operands_round(b, in, v_add(b, v_select(b, near_start, in.x, in.y), step));
}

const OpDef binary_ops[] = {
    {"add.Tensor|Scalar", lower_add, BOOLS | NUMBERS, POINTWISE},
    {"sub.Tensor|Scalar", lower_sub, NUMBERS, POINTWISE},
    {"rsub.Tensor|Scalar", lower_rsub, NUMBERS, POINTWISE},
    {"mul.Tensor|Scalar", .dtypes = BOOLS | NUMBERS, .binary = v_mul},
    {"div.Tensor|Scalar", .dtypes = INEXACT, TO_FLOAT, .binary = v_div},
    {"pow.Tensor_Scalar|Tensor_Tensor|Scalar", lower_pow, NUMBERS, POINTWISE},
    {"bitwise_and.Tensor|Scalar", .dtypes = BOOLS | INTS, .binary = v_and},
    {"bitwise_or.Tensor|Scalar", .dtypes = BOOLS | INTS, .binary = v_or},
    {"addcmul", lower_addcmul, NUMBERS, POINTWISE},
    {"addcdiv", lower_addcdiv, INEXACT, POINTWISE},
    {"lerp.Scalar|Tensor", lower_lerp, INEXACT, POINTWISE},
    {0},
};
