// binary.c: pointwise arithmetic on two or three tensors.
#include "ops/pointwise/formula.h"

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

// One sum or product of bf16 tensors rounds alike in bf16 and by way of f32. Widening it would let XLA keep the f32
// result in memory, if excess precision is allowed. The optional argument 2 is alpha.
static Operands simple_operands(Args *args) {
  Operands in = args_operands(args, 2);
  bool stays_narrow = in.dtype == DTYPE_BF16 && (!arg_given(args, 2) || arg_equals(args, 2, 1));
  for (int i = 0; i < 2; i++) stays_narrow = stays_narrow && arg_is_tensor(args, i) && arg_shape(args, i).rank > 0;
  return stays_narrow ? (Operands){in.dtype, in.dtype, arg_as(args, 0, in.dtype), arg_as(args, 1, in.dtype)} : in;
}

// mul.Tensor(Tensor self, Tensor other) -> Tensor
static Val lower_mul(Builder *b, Args *args) {
  Operands in = simple_operands(args);
  return operands_round(b, in, v_mul(b, in.x, in.y));
}

// add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_add(Builder *b, Args *args) {
  Operands in = simple_operands(args);
  return operands_round(b, in, v_add(b, in.x, times_alpha(b, args, in, in.y)));
}

static Val subtract(Builder *b, Args *args, bool reversed) {
  REQUIRE(b, arg_dtype(args, 0) != DTYPE_BOOL && arg_dtype(args, 1) != DTYPE_BOOL,
          "Subtraction, the `-` operator, with a bool tensor is not supported. Use `^` or `~` instead.");
  Operands in = simple_operands(args);
  return operands_round(b, in, v_sub(b, reversed ? in.y : in.x, times_alpha(b, args, in, reversed ? in.x : in.y)));
}

// sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_sub(Builder *b, Args *args) { return subtract(b, args, false); }

// rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_rsub(Builder *b, Args *args) { return RESULT_FOLLOWING(args, subtract(b, args, true), 1, 0); }

// _add_relu.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
static Val lower_add_relu(Builder *b, Args *args) {
  Val sum = lower_add(b, args);
  return v_max(b, sum, v_like(b, sum, 0));
}

enum { PRODUCT, BASE, EXPONENT };

static Val exponent_remains(Builder *b, const Val *state, const void *context) {
  (void)context;
  return v_any(b, above(b, state[EXPONENT], 0));
}

static Val is_odd(Builder *b, Val x) { return v_cast(b, v_and(b, x, v_like(b, x, 1)), DTYPE_BOOL); }

static void square_and_multiply(Builder *b, Val *state, const void *context) {
  (void)context;
  state[PRODUCT] = v_select(b, is_odd(b, state[EXPONENT]), v_mul(b, state[PRODUCT], state[BASE]), state[PRODUCT]);
  state[BASE] = v_square(b, state[BASE]);
  state[EXPONENT] = v_shift_right(b, state[EXPONENT], 1);
}

// XLA's own power may read only the exponent's low six bits.
static Val integer_power(Builder *b, Val x, Val y) {
  broadcast_pair(b, &x, &y);
  // Only 1 and -1 have a reciprocal, and for them the exponent's parity decides.
  Val inverts = below(b, y, 0),
      start = put_where(b, v_and(b, inverts, v_not(b, equals(b, v_abs(b, x), 1))), 0, v_like(b, x, 1));
  Val exponent = v_select(b, inverts, v_and(b, y, v_like(b, y, 1)), y);
  return v_while(b, VALS(start, x, exponent), exponent_remains, square_and_multiply, NULL).items[PRODUCT];
}

static Val power(Builder *b, Args *args, Val x, Val y) {
  if (arg_equals(args, 1, 0)) return v_full(b, val_dtype(x), val_shape(x), 1);
  if (arg_equals(args, 1, 1)) return x;
  if (!check_dtype(b, val_dtype(x), NUMBERS)) return val_poison();
  if (arg_equals(args, 1, 2)) return v_square(b, x);
  if (arg_equals(args, 1, 3)) return v_mul(b, v_square(b, x), x);
  if (dtype_is_integral(val_dtype(x))) {
    REQUIRE(b, !arg_below(args, 1, 0), "Integers to negative integer powers are not allowed.");
    return arg_below(args, 1, 64) ? v_pow(b, x, y) : integer_power(b, x, y);
  }
  if (arg_equals(args, 1, 0.5)) return v_sqrt(b, x);
  if (arg_equals(args, 1, -0.5)) return v_rsqrt(b, x);
  if (arg_equals(args, 1, -1)) return v_reciprocal(b, x);
  if (arg_equals(args, 1, -2)) return v_reciprocal(b, v_square(b, x));
  return v_pow(b, x, y);
}

// pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor
static Val lower_pow(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  Val result = operands_round(b, in, power(b, args, in.x, in.y));
  return arg_is_tensor(args, 0) ? result : result_in_order(args, result, NULL);
}

// addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor
static Val lower_addcmul(Builder *b, Args *args) {
  Operands in = args_operands(args, 3);
  Val product = v_mul(b, v_mul(b, arg_scalar_or(args, 3, in.compute, 1), in.y), in.z);
  return operands_round(b, in, v_add(b, in.x, product));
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
  REQUIRE(b, !val_rank(in.z) || arg_dtype(args, 0) == arg_dtype(args, 2),
          "expected dtype %s for `weight` but got dtype %s", dtype_name(arg_dtype(args, 0)),
          dtype_name(arg_dtype(args, 2)));
  if (!check_dtype(b, arg_dtype(args, 0), INEXACT)) return val_poison();
  // Measuring from the nearer end makes both ends exact.
  Val size = v_abs(b, in.z), near_start = v_lt(b, size, v_like(b, size, 0.5));
  Val step = v_mul(b, v_select(b, near_start, in.z, v_plus(b, in.z, -1)), v_sub(b, in.y, in.x));
  return operands_round(b, in, v_add(b, v_select(b, near_start, in.x, in.y), step));
}

// PyTorch casts the result only if there is one weight for all elements.
static bool is_lerp_out(const Call *call, DType result, DType out) {
  bool has_weights = call->args[2].kind == ARG_TENSOR && call->tensors[call->args[2].index].view.rank > 0;
  return has_weights ? out == result : dtype_can_cast(result, out);
}

static Val arctangent(Builder *b, Val y, Val x) { return v_binary(b, "stablehlo.atan2", y, x); }

static Val hypotenuse(Builder *b, Val x, Val y) {
  return put_where(b, v_or(b, is_infinite(b, x), is_infinite(b, y)), INFINITY, v_abs(b, v_complex(b, x, y)));
}

static Val copy_sign(Builder *b, Val x, Val y) { return negate_where(b, sign_bit(b, y), v_abs(b, x)); }

static Val next_after(Builder *b, Val x, Val y) { return v_binary(b, "chlo.next_after", x, y); }

// The logarithm of base^x + base^y, where rate is the natural logarithm of the base.
static Val log_of_sum(Builder *b, Val x, Val y, double rate) {
  Val x_leads = v_gt(b, v_real(b, x), v_real(b, y));
  Val high = v_select(b, x_leads, x, y), low = v_select(b, x_leads, y, x);
  Val rise = v_log1p(b, v_exp(b, v_times(b, v_sub(b, low, high), rate)));
  Val same_infinity = v_and(b, is_infinite(b, v_real(b, x)), v_eq(b, v_real(b, x), v_real(b, y)));
  return v_select(b, same_infinity, x, v_add(b, high, v_times(b, rise, 1 / rate)));
}

static Val logaddexp(Builder *b, Val x, Val y) { return log_of_sum(b, x, y, 1); }
static Val logaddexp2(Builder *b, Val x, Val y) { return log_of_sum(b, x, y, M_LN2); }

static Val times_log(Builder *b, Val x, Val y, Val log) {
  return put_where(b, v_and(b, equals(b, x, 0), v_not(b, v_is_nan(b, y))), 0, v_mul(b, x, log));
}

static Val xlogy(Builder *b, Val x, Val y) { return times_log(b, x, y, v_log(b, y)); }
static Val xlog1py(Builder *b, Val x, Val y) { return times_log(b, x, y, v_log1p(b, y)); }

// ldexp.Tensor(Tensor self, Tensor other) -> Tensor
static Val lower_ldexp(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  Val two = v_like(b, in.x, 2);
  // PyTorch composes this case, and so rounds the power.
  if (dtype_is_complex(in.dtype) || !dtype_is_integral(arg_dtype(args, 1)))
    return operands_round(b, in, v_mul(b, in.x, v_widen(b, operands_round(b, in, v_pow(b, two, in.y)))));
  // In two steps, since the power may overflow where the product does not.
  double limit = is_double(two) ? 2046 : 254;
  Val exponent = confine(b, arg_as(args, 1, in.compute), -limit, limit), half = v_floor(b, v_times(b, exponent, 0.5));
  return operands_round(b, in, v_mul(b, v_mul(b, in.x, v_pow(b, two, half)), v_pow(b, two, v_sub(b, exponent, half))));
}

static void check_complex_parts(Builder *b, Args *args) {
  DType first = arg_dtype(args, 0), second = arg_dtype(args, 1);
  if (first != second || !dtype_in(first, FLOATS) || first == DTYPE_BF16)
    builder_fail(b, ERR_RUNTIME, "Expected both inputs to be float16, float32 or float64, but got %s and %s",
                 dtype_name(first), dtype_name(second));
}

// complex(Tensor real, Tensor imag) -> Tensor
static Val lower_complex(Builder *b, Args *args) {
  check_complex_parts(b, args);
  return RESULT_FOLLOWING(args, v_complex(b, arg_tensor(args, 0), arg_tensor(args, 1)), 0, 1);
}

// polar(Tensor abs, Tensor angle) -> Tensor
static Val lower_polar(Builder *b, Args *args) {
  check_complex_parts(b, args);
  Operands in = args_operands(args, 2);
  Val result = v_complex(b, v_mul(b, in.x, cosine(b, in.y)), v_mul(b, in.x, sine(b, in.y)));
  return RESULT_FOLLOWING(args, v_cast(b, result, dtype_complex(in.dtype)), 0, 1);
}

const OpDef binary_ops[] = {
    {"add.Tensor|Scalar", lower_add, BOOLS | NUMBERS, POINTWISE},
    {"sub.Tensor|Scalar", lower_sub, NUMBERS, POINTWISE},
    {"rsub.Tensor|Scalar", lower_rsub, NUMBERS, POINTWISE},
    {"mul.Tensor|Scalar", lower_mul, BOOLS | NUMBERS, POINTWISE},
    {"pow.Tensor_Scalar|Tensor_Tensor|Scalar", lower_pow, BOOLS | NUMBERS, POINTWISE},
    {"addcmul", lower_addcmul, NUMBERS, POINTWISE},
    {"addcdiv", lower_addcdiv, INEXACT, POINTWISE},
    {"lerp.Scalar|Tensor", lower_lerp, INEXACT, POINTWISE, .accepts_out = is_lerp_out},
    {"_add_relu.Tensor|Scalar", lower_add_relu, REALS, POINTWISE},
    {"atan2", .dtypes = FLOATS, TO_FLOAT, .binary = arctangent},
    {"hypot", .dtypes = FLOATS, .binary = hypotenuse},
    {"copysign.Tensor|Scalar", .dtypes = FLOATS, TO_FLOAT, .binary = copy_sign},
    {"nextafter", .dtypes = FLOATS, EXACT, .binary = next_after},
    {"logaddexp", .dtypes = INEXACT, .binary = logaddexp},
    {"logaddexp2", .dtypes = FLOATS, .binary = logaddexp2},
    {"xlogy.Tensor|Scalar_Self|Scalar_Other", .dtypes = FLOATS, TO_FLOAT, .binary = xlogy},
    {"special_xlog1py.default|self_scalar|other_scalar", .dtypes = FLOATS, TO_FLOAT, .binary = xlog1py},
    {"ldexp.Tensor", lower_ldexp, INEXACT, POINTWISE | TO_FLOAT},
    {"complex", lower_complex},
    {"polar", lower_polar},
    {0},
};
