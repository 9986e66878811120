// compare.c: pointwise ops that compare or choose.
#include "ops/pointwise/formula.h"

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
  if (arg_is_tensor(args, 2) && dtype_is_complex(arg_dtype(args, 2)) && dtype_in(arg_dtype(args, 0), REALS))
    v_check(b, equals(b, v_imag(b, arg_tensor(args, 2)), 0), ERR_RUNTIME, "a complex value cannot fill a real tensor");
  return v_select(b, arg_tensor(args, 1), value, arg_tensor(args, 0));
}

// The bounds are the arguments at low and high, where those are given.
static Val clamp(Builder *b, Args *args, int low, int high) {
  REQUIRE(b, arg_given(args, low) || arg_given(args, high), "At least one of 'min' or 'max' must not be None");
  Operands in = args_operands(args, 3);
  Val raised = arg_given(args, low) ? v_max(b, in.x, arg_scalar(args, low, in.dtype)) : in.x;
  return arg_given(args, high) ? v_min(b, raised, arg_scalar(args, high, in.dtype)) : raised;
}

// clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor
static Val lower_clamp(Builder *b, Args *args) { return clamp(b, args, 1, 2); }

// clamp_max(Tensor self, Scalar max) -> Tensor
static Val lower_clamp_max(Builder *b, Args *args) { return clamp(b, args, 2, 1); }

static Val require_real(Builder *b, Val x) {
  REQUIRE(b, !dtype_is_complex(val_dtype(x)), "not implemented for complex tensors.");
  return x;
}

static Val maximum(Builder *b, Val x, Val y) { return v_max(b, require_real(b, x), y); }
static Val minimum(Builder *b, Val x, Val y) { return v_min(b, require_real(b, x), y); }
static Val unless_nan(Builder *b, Val x, Val otherwise) { return v_select(b, v_is_nan(b, x), otherwise, x); }
static Val larger_number(Builder *b, Val x, Val y) { return maximum(b, unless_nan(b, x, y), unless_nan(b, y, x)); }
static Val smaller_number(Builder *b, Val x, Val y) { return minimum(b, unless_nan(b, x, y), unless_nan(b, y, x)); }

// heaviside(Tensor self, Tensor values) -> Tensor
static Val lower_heaviside(Builder *b, Args *args) {
  Val x = require_real(b, arg_tensor(args, 0)), at_zero = arg_tensor(args, 1);
  if (!check_same_dtype(b, x, at_zero)) return val_poison();
  return v_select(b, equals(b, x, 0), at_zero, v_cast(b, above(b, x, 0), val_dtype(x)));
}

static Val is_at_infinity(Builder *b, Val x, double infinity) {
  if (dtype_is_integral(val_dtype(x))) return v_full(b, DTYPE_BOOL, val_shape(x), 0);
  return equals(b, require_real(b, x), infinity);
}

static Val is_positive_infinity(Builder *b, Val x) { return is_at_infinity(b, x, INFINITY); }
static Val is_negative_infinity(Builder *b, Val x) { return is_at_infinity(b, x, -INFINITY); }

static Val has_infinity(Builder *b, Val x) {
  Val in_real = is_positive_infinity(b, v_abs(b, v_real(b, x)));
  return dtype_is_complex(val_dtype(x)) ? v_or(b, in_real, is_infinite(b, v_imag(b, x))) : in_real;
}

// equal(Tensor self, Tensor other) -> bool
static Val lower_equal(Builder *b, Args *args) {
  if (!shape_eq(b, arg_shape(args, 0), arg_shape(args, 1))) return v_int(b, DTYPE_BOOL, false);
  return v_all(b, v_eq(b, arg_tensor(args, 0), arg_tensor(args, 1)));
}

static Val measure_truth(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0);
  REQUIRE(b, size_is(b, shape_numel(b, val_shape(x)), 1), "Boolean value of a Tensor of shape %s is ambiguous",
          shape_text(b, val_shape(x)));
  return v_cast(b, v_all(b, v_cast(b, x, DTYPE_BOOL)), DTYPE_I64);
}

// _assert_async.msg(Tensor self, str assert_msg) -> ()
// Eagerly it waits, as on the CPU: a check on the device runs only if something needs the op's result.
static Val lower_assert(Builder *b, Args *args) {
  const char *message = arg_string(args, 1);
  if (!message || !*message) message = "Expected Tensor with single nonzero value, but got zero";
  if (args_are_measured(args)) {
    REQUIRE(b, !size_is(b, arg_measured(args), 0), "%s", message);
    return val_tuple(b, NO_VALS);
  }
  Val holds = v_cast(b, measure_truth(b, args), DTYPE_BOOL);
  v_check(b, holds, ERR_RUNTIME, message);
  return holds;
}

// Its check never waits, and fails at the next read of anything that was computed from the result.
static Val lower_checked(Builder *b, Args *args) {
  v_check(b, v_all(b, arg_as(args, 1, DTYPE_BOOL)), ERR_RUNTIME, arg_string(args, 2));
  return arg_tensor(args, 0);
}

const OpDef compare_ops[] = {
    {"eq.Tensor|Scalar", .flags = EXACT, .binary = v_eq},
    {"ne.Tensor|Scalar", .flags = EXACT, .binary = v_ne},
    {"lt.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_lt},
    {"le.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_le},
    {"gt.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_gt},
    {"ge.Tensor|Scalar", .dtypes = ALL_DTYPES & ~COMPLEXES, EXACT, .binary = v_ge},
    {"isnan", .flags = EXACT, .unary = v_is_nan},
    {"where.self", lower_where, .flags = POINTWISE | EXACT_OUT},
    {"masked_fill.Scalar|Tensor", lower_masked_fill, .flags = FILLS_SOME},
    {"clamp", lower_clamp, BOOLS | REALS, POINTWISE | EXACT | EXACT_OUT},
    {"clamp.Tensor", lower_clamp, BOOLS | REALS, POINTWISE | EXACT},
    {"clamp_min", lower_clamp, BOOLS | REALS, POINTWISE | EXACT | EXACT_OUT},
    {"clamp_min.Tensor", lower_clamp, BOOLS | REALS, POINTWISE | EXACT},
    {"clamp_max", lower_clamp_max, BOOLS | REALS, POINTWISE | EXACT | EXACT_OUT},
    {"clamp_max.Tensor", lower_clamp_max, BOOLS | REALS, POINTWISE | EXACT},
    {"maximum", .flags = EXACT, .binary = maximum},
    {"minimum", .flags = EXACT, .binary = minimum},
    {"fmax", .flags = EXACT, .binary = larger_number},
    {"fmin", .flags = EXACT, .binary = smaller_number},
    {"heaviside", lower_heaviside, .flags = POINTWISE | EXACT_OUT},
    {"isinf", .unary = has_infinity},
    {"isposinf", .flags = EXACT_OUT, .unary = is_positive_infinity},
    {"isneginf", .flags = EXACT_OUT, .unary = is_negative_infinity},
    {"equal", lower_equal},
    {"_assert_async.default|msg", lower_assert, .flags = ASSERTS, .measure = measure_truth},
    {"_checked", lower_checked, .schema = "(Tensor self, Tensor holds, str message) -> Tensor"},
    {0},
};
