// elementwise.c: casts and arithmetic. Garbage in the padding only makes more garbage there.
#include <math.h>

#include "hlo/v.h"

static Val emit_map(Builder *b, const char *name, DType dtype, Val x) {
  return builder_emit_elementwise(b, name, dtype, val_shape(x), VALS(x), NULL);
}

// The exponent of an f32, rounded to the nearest. PyTorch drops the sign, where XLA would give NaN, as it does for
// zero.
static Val to_exponent(Builder *b, Val x) {
  Val bits = v_bitcast(b, x, DTYPE_U32);
  bits = v_min(b, v_and(b, bits, v_like(b, bits, 0x7FFFFFFF)), v_like(b, bits, 0x7F800000));
  // Ties round up, but for the one among the subnormals.
  Val half = v_keep(b, v_ne(b, bits, v_like(b, bits, 1 << 22)), v_like(b, bits, 1 << 22));
  return v_bitcast(b, v_cast(b, v_shift_right(b, v_add(b, bits, half), 23), DTYPE_U8), DTYPE_F8E8M0FNU);
}

// Keeps five bits of an f32's mantissa, and sets the last if any after it was set. On the host XLA reaches float8
// through f16, and would otherwise round a number that is near a tie to the tie first.
static Val round_to_odd(Builder *b, Val x) {
  Val bits = v_bitcast(b, x, DTYPE_U32), dropped = v_like(b, bits, (1 << 18) - 1);
  bits = v_or(b, bits, v_add(b, v_and(b, bits, dropped), dropped));
  return v_bitcast(b, v_and(b, bits, v_not(b, dropped)), DTYPE_F32);
}

// From an f32. XLA gives NaN for an e4m3fn that overflows, which PyTorch saturates. On the host it also keeps the sign
// of a number that rounds to zero, and in the fnuz types those bits are NaN.
static Val to_float8(Builder *b, Val x, DType dtype) {
  if (dtype == DTYPE_F8E8M0FNU) return to_exponent(b, x);
  if (dtype == DTYPE_F8E4M3FN)
    x = v_clamp(b, x, v_like(b, x, -dtype_max_float(dtype)), v_like(b, x, dtype_max_float(dtype)));
  if (dtype == DTYPE_F8E4M3FNUZ || dtype == DTYPE_F8E5M2FNUZ) {
    Val half_of_least = v_like(b, x, dtype == DTYPE_F8E4M3FNUZ ? 0x1p-11 : 0x1p-18);
    x = v_select(b, v_le(b, v_abs(b, x), half_of_least), v_like(b, x, 0), x);
  }
  return emit_map(b, "stablehlo.convert", dtype, round_to_odd(b, x));
}

Val v_cast(Builder *b, Val x, DType dtype) {
  DType from = val_dtype(x);
  // Poison stays f32, so a cast in two steps would never arrive.
  if (builder_failed(b)) return val_poison();
  if (from == dtype) return x;
  REQUIRE_OR(
      ERR_NOT_IMPLEMENTED, b, from != DTYPE_F4X2 && dtype != DTYPE_F4X2,
      "cannot cast %s to %s, since an element of float4 is two numbers; work on its bits, with .view(torch.uint8)",
      dtype_name(from), dtype_name(dtype));
  if (dtype == DTYPE_BOOL) return v_ne(b, v_widen(b, x), v_float(b, dtype_compute(from), 0));
  if (dtype_is_complex(dtype))
    return v_complex(b, v_cast(b, v_real(b, x), dtype_real(dtype)), v_cast(b, v_imag(b, x), dtype_real(dtype)));
  if (dtype_is_complex(from)) return v_cast(b, v_real(b, x), dtype);
  // PyTorch reaches and leaves the narrow floats through f32.
  if (from != DTYPE_F32 && dtype != DTYPE_F32 &&
      (dtype_in(from, HALVES | FLOAT8S) || dtype_in(dtype, HALVES | FLOAT8S)))
    return v_cast(b, v_cast(b, x, DTYPE_F32), dtype);
  if (dtype_in(dtype, FLOAT8S)) return to_float8(b, x, dtype);
  // XLA saturates where the CPU wraps around.
  if (dtype_is_float(from) && dtype_in(dtype, INTS) && (dtype_size(dtype) < 4 || dtype == DTYPE_U32))
    return v_cast(b, v_cast(b, x, dtype == DTYPE_U32 ? DTYPE_I64 : DTYPE_I32), dtype);
  return emit_map(b, "stablehlo.convert", dtype, x);
}

Val v_widen(Builder *b, Val x) { return v_cast(b, x, dtype_compute(val_dtype(x))); }

Val v_bitcast(Builder *b, Val x, DType dtype) {
  if (val_dtype(x) == dtype) return x;
  int from_size = dtype_size(val_dtype(x)), to_size = dtype_size(dtype);
  if (to_size > from_size && val_rank(x)) x = v_unpad(b, x, DIM_BIT(val_rank(x) - 1));
  if (to_size == from_size) return emit_map(b, "stablehlo.bitcast_convert", dtype, x);
  Shape shape = val_shape(x);
  if (to_size < from_size) shape = shape_append(b, shape, size_const(b, from_size / to_size));
  if (to_size > from_size && shape.rank) shape.rank--;
  return builder_emit(b, "stablehlo.bitcast_convert", dtype, shape, VALS(x), NULL);
}

static DType promoted(Builder *b, Val x, Val y) {
  DType dtype = dtype_promote(val_dtype(x), val_dtype(y));
  if (dtype != DTYPE_NONE) return dtype;
  builder_fail(b, ERR_RUNTIME, "%s and %s cannot be promoted to one dtype; cast one of them", dtype_name(val_dtype(x)),
               dtype_name(val_dtype(y)));
  return DTYPE_F32;
}

// The result has the operands' dtype if dtype is DTYPE_NONE.
static Val emit_pair(Builder *b, const char *name, DType dtype, Val x, Val y, const char *attributes) {
  DType common = promoted(b, x, y);
  if (common == DTYPE_C32) {
    Val wide = emit_pair(b, name, dtype, v_cast(b, x, DTYPE_C64), y, attributes);
    return dtype == DTYPE_NONE ? v_cast(b, wide, common) : wide;
  }
  Shape shape = shape_broadcast(b, val_shape(x), val_shape(y));
  x = v_expand(b, v_cast(b, x, common), shape);
  y = v_expand(b, v_cast(b, y, common), shape);
  return builder_emit_elementwise(b, name, dtype == DTYPE_NONE ? common : dtype, shape, VALS(x, y), attributes);
}

Val v_unary(Builder *b, const char *name, Val x) {
  if (val_dtype(x) == DTYPE_C32) return v_cast(b, v_unary(b, name, v_widen(b, x)), DTYPE_C32);
  return emit_map(b, name, val_dtype(x), x);
}

Val v_binary(Builder *b, const char *name, Val x, Val y) { return emit_pair(b, name, DTYPE_NONE, x, y, NULL); }

static bool both_bool(Val x, Val y) { return val_dtype(x) == DTYPE_BOOL && val_dtype(y) == DTYPE_BOOL; }

// An instruction whose meaning on bools is that of a logical one.
static Val arithmetic(Builder *b, const char *name, const char *logical, Val x, Val y) {
  return v_binary(b, both_bool(x, y) ? logical : name, x, y);
}

Val v_add(Builder *b, Val x, Val y) { return arithmetic(b, "stablehlo.add", "stablehlo.or", x, y); }
Val v_sub(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.subtract", x, y); }
Val v_mul(Builder *b, Val x, Val y) { return arithmetic(b, "stablehlo.multiply", "stablehlo.and", x, y); }
Val v_div(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.divide", x, y); }
Val v_rem(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.remainder", x, y); }
Val v_pow(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.power", x, y); }
Val v_max(Builder *b, Val x, Val y) { return arithmetic(b, "stablehlo.maximum", "stablehlo.or", x, y); }
Val v_min(Builder *b, Val x, Val y) { return arithmetic(b, "stablehlo.minimum", "stablehlo.and", x, y); }
Val v_clamp(Builder *b, Val x, Val low, Val high) { return v_min(b, v_max(b, x, low), high); }
Val v_and(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.and", x, y); }
Val v_or(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.or", x, y); }
Val v_xor(Builder *b, Val x, Val y) { return v_binary(b, "stablehlo.xor", x, y); }
Val v_not(Builder *b, Val x) { return v_unary(b, "stablehlo.not", x); }

Val v_shift_left(Builder *b, Val x, int bits) { return v_binary(b, "stablehlo.shift_left", x, v_like(b, x, bits)); }

Val v_shift_right(Builder *b, Val x, int bits) {
  return v_binary(b, "stablehlo.shift_right_logical", x, v_like(b, x, bits));
}

Val v_plus(Builder *b, Val x, double k) { return v_add(b, x, v_like(b, x, k)); }
Val v_times(Builder *b, Val x, double k) { return v_mul(b, x, v_like(b, x, k)); }
Val v_from(Builder *b, double k, Val x) { return v_sub(b, v_like(b, x, k), x); }

Val v_neg(Builder *b, Val x) { return v_unary(b, "stablehlo.negate", x); }

static Val masked_bits(Builder *b, Val x, uint32_t mask) {
  return v_bitcast(b, v_and(b, v_bitcast(b, x, DTYPE_U32), v_int(b, DTYPE_U32, mask)), DTYPE_F32);
}

// XLA's magnitude of a C64 can be a unit off, and a norm's gradient looks for the elements whose magnitude equals the
// norm. So this takes a step of Newton's method, in halves of 12 bits, whose products are exact.
static Val refine_magnitude(Builder *b, Val x, Val rough) {
  Val confined = v_clamp(b, rough, v_like(b, rough, 0x1p-100), v_like(b, rough, 0x1p100));
  Val unit = masked_bits(b, confined, 0x7F800000), inverse = v_reciprocal(b, unit);
  Val real = v_abs(b, v_real(b, x)), imag = v_abs(b, v_imag(b, x));
  // The two that nearly cancel are summed first.
  Val sides[] = {v_max(b, real, imag), rough, v_min(b, real, imag)};
  Val zero = v_like(b, rough, 0), excess[] = {zero, zero};
  for (int i = 0; i < 3; i++) {
    Val side = v_mul(b, sides[i], inverse), high = masked_bits(b, side, 0xFFFFF000), low = v_sub(b, side, high);
    Val square[] = {v_square(b, high), v_mul(b, low, v_add(b, side, high))};
    for (int part = 0; part < 2; part++) excess[part] = (i == 1 ? v_sub : v_add)(b, excess[part], square[part]);
  }
  Val step = v_div(b, v_add(b, excess[0], excess[1]), v_times(b, v_mul(b, rough, inverse), 2));
  return v_select(b, v_eq(b, confined, rough), v_add(b, rough, v_mul(b, step, unit)), rough);
}

Val v_abs(Builder *b, Val x) {
  DType dtype = val_dtype(x);
  if (dtype_is_integral(dtype) && !dtype_in(dtype, SIGNED_INTS)) return x;
  if (dtype == DTYPE_C32) return v_cast(b, v_abs(b, v_widen(b, x)), DTYPE_F16);
  Val magnitude = emit_map(b, "stablehlo.abs", dtype_real(dtype), x);
  if (!dtype_is_complex(dtype)) return magnitude;
  // An infinite part decides, even if the other is NaN.
  Val infinity = v_like(b, magnitude, INFINITY);
  Val is_infinite = v_or(b, v_eq(b, v_abs(b, v_real(b, x)), infinity), v_eq(b, v_abs(b, v_imag(b, x)), infinity));
  return v_select(b, is_infinite, infinity, dtype == DTYPE_C64 ? refine_magnitude(b, x, magnitude) : magnitude);
}

Val v_square(Builder *b, Val x) { return v_mul(b, x, x); }
Val v_reciprocal(Builder *b, Val x) { return v_div(b, v_like(b, x, 1), x); }
Val v_sqrt(Builder *b, Val x) { return v_unary(b, "stablehlo.sqrt", x); }
Val v_rsqrt(Builder *b, Val x) { return v_unary(b, "stablehlo.rsqrt", x); }
Val v_exp(Builder *b, Val x) { return v_unary(b, "stablehlo.exponential", x); }
Val v_expm1(Builder *b, Val x) { return v_unary(b, "stablehlo.exponential_minus_one", x); }
Val v_log(Builder *b, Val x) { return v_unary(b, "stablehlo.log", x); }
Val v_log1p(Builder *b, Val x) { return v_unary(b, "stablehlo.log_plus_one", x); }
Val v_tanh(Builder *b, Val x) { return v_unary(b, "stablehlo.tanh", x); }
Val v_sigmoid(Builder *b, Val x) { return v_unary(b, "stablehlo.logistic", x); }
Val v_floor(Builder *b, Val x) { return v_unary(b, "stablehlo.floor", x); }
Val v_ceil(Builder *b, Val x) { return v_unary(b, "stablehlo.ceil", x); }

// The f16 in the low bits of a u32, and the reverse.
static Val half_from_bits(Builder *b, Val bits) { return v_bitcast(b, v_cast(b, bits, DTYPE_U16), DTYPE_F16); }
static Val bits_of_half(Builder *b, Val x) { return v_cast(b, v_bitcast(b, x, DTYPE_U16), DTYPE_U32); }

Val v_real(Builder *b, Val x) {
  if (val_dtype(x) == DTYPE_C32) return half_from_bits(b, v_bitcast(b, x, DTYPE_U32));
  return dtype_is_complex(val_dtype(x)) ? emit_map(b, "stablehlo.real", dtype_real(val_dtype(x)), x) : x;
}

Val v_imag(Builder *b, Val x) {
  if (val_dtype(x) == DTYPE_C32) return half_from_bits(b, v_shift_right(b, v_bitcast(b, x, DTYPE_U32), 16));
  if (!dtype_is_complex(val_dtype(x))) return v_zeros_like(b, x);
  return emit_map(b, "stablehlo.imag", dtype_real(val_dtype(x)), x);
}

Val v_conj(Builder *b, Val x) {
  return dtype_is_complex(val_dtype(x)) ? v_complex(b, v_real(b, x), v_neg(b, v_imag(b, x))) : x;
}

Val v_complex(Builder *b, Val real, Val imag) {
  DType dtype = dtype_complex(promoted(b, real, imag));
  real = v_cast(b, real, dtype_real(dtype));
  imag = v_cast(b, imag, dtype_real(dtype));
  if (dtype != DTYPE_C32) return emit_pair(b, "stablehlo.complex", dtype, real, imag, NULL);
  return v_bitcast(b, v_or(b, bits_of_half(b, real), v_shift_left(b, bits_of_half(b, imag), 16)), dtype);
}

static Val compare(Builder *b, const char *direction, Val x, Val y) {
  // Left to infer the type, the host plugin folds a comparison of constants as if they were unsigned.
  if (dtype_in(promoted(b, x, y), SIGNED_INTS))
    direction = builder_format(b, "%s, compare_type = #stablehlo<comparison_type SIGNED>", direction);
  return emit_pair(b, "stablehlo.compare", DTYPE_BOOL, x, y, direction);
}

// PyTorch compares float4 by its bits.
static Val compare_equality(Builder *b, const char *direction, Val x, Val y) {
  if (val_dtype(x) != DTYPE_F4X2 || val_dtype(y) != DTYPE_F4X2) return compare(b, direction, x, y);
  return compare(b, direction, v_bitcast(b, x, DTYPE_U8), v_bitcast(b, y, DTYPE_U8));
}

#define DIRECTION(name) "comparison_direction = #stablehlo<comparison_direction " name ">"
Val v_eq(Builder *b, Val x, Val y) { return compare_equality(b, DIRECTION("EQ"), x, y); }
Val v_ne(Builder *b, Val x, Val y) { return compare_equality(b, DIRECTION("NE"), x, y); }
Val v_lt(Builder *b, Val x, Val y) { return compare(b, DIRECTION("LT"), x, y); }
Val v_le(Builder *b, Val x, Val y) { return compare(b, DIRECTION("LE"), x, y); }
Val v_gt(Builder *b, Val x, Val y) { return compare(b, DIRECTION("GT"), x, y); }
Val v_ge(Builder *b, Val x, Val y) { return compare(b, DIRECTION("GE"), x, y); }

Val v_is_nan(Builder *b, Val x) { return v_ne(b, x, x); }

Val v_select(Builder *b, Val condition, Val on_true, Val on_false) {
  DType dtype = promoted(b, on_true, on_false);
  Shape shape = shape_broadcast(b, val_shape(condition), val_shape(on_true));
  shape = shape_broadcast(b, shape, val_shape(on_false));
  condition = v_expand(b, v_cast(b, condition, DTYPE_BOOL), shape);
  on_true = v_expand(b, v_cast(b, on_true, dtype), shape);
  on_false = v_expand(b, v_cast(b, on_false, dtype), shape);
  return builder_emit_elementwise(b, "stablehlo.select", dtype, shape, VALS(condition, on_true, on_false), NULL);
}

Val v_keep(Builder *b, Val condition, Val x) { return v_select(b, condition, x, v_like(b, x, 0)); }
