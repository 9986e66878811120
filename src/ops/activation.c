// activation.c: activation functions and their gradients.
#include <math.h>

#include "ops/args.h"

static Val relu(Builder *b, Val x) { return v_max(b, x, v_like(b, x, 0)); }

static Val tanh_backward(Builder *b, Val grad, Val output) {
  return v_mul(b, grad, v_conj(b, v_from(b, 1, v_square(b, output))));
}

// threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor
static Val lower_threshold_backward(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  return v_keep(b, v_not(b, v_le(b, in.y, arg_scalar(args, 2, in.compute))), in.x);
}

#define GELU_CUBIC 0.044715
#define GELU_SLOPE (M_2_SQRTPI * M_SQRT1_2)

static bool is_tanh_gelu(Builder *b, Args *args, int index) {
  if (!arg_string_is(args, index, "none") && !arg_string_is(args, index, "tanh"))
    builder_fail(b, ERR_RUNTIME, "approximate argument must be either none or tanh.");
  return arg_string_is(args, index, "tanh");
}

// 2 * P(X <= x) - 1 for a standard normal X, or its approximation.
static Val gelu_gate(Builder *b, Val x, bool by_tanh) {
  if (!by_tanh) return v_unary(b, "chlo.erf", v_times(b, x, M_SQRT1_2));
  return v_tanh(b, v_times(b, v_add(b, x, v_times(b, v_mul(b, v_square(b, x), x), GELU_CUBIC)), GELU_SLOPE));
}

// gelu(Tensor self, *, str approximate='none') -> Tensor
static Val lower_gelu(Builder *b, Args *args) {
  Operands in = args_operands(args, 1);
  return operands_round(b, in,
                        v_mul(b, v_times(b, in.x, 0.5), v_plus(b, gelu_gate(b, in.x, is_tanh_gelu(b, args, 1)), 1)));
}

// gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor
static Val lower_gelu_backward(Builder *b, Args *args) {
  Operands in = args_operands(args, 2);
  bool by_tanh = is_tanh_gelu(b, args, 2);
  Val x = in.y, gate = gelu_gate(b, x, by_tanh);
  Val steepness =
      by_tanh ? v_mul(b, v_from(b, 1, v_square(b, gate)), v_plus(b, v_times(b, v_square(b, x), 3 * GELU_CUBIC), 1))
              : v_exp(b, v_times(b, v_square(b, x), -0.5));
  Val slope = v_times(b, v_add(b, v_plus(b, gate, 1), v_mul(b, x, v_times(b, steepness, GELU_SLOPE))), 0.5);
  return operands_round(b, in, v_mul(b, in.x, slope));
}

const OpDef activation_ops[] = {
    {"relu", .dtypes = REALS, EXACT, .unary = relu},
    {"threshold_backward", lower_threshold_backward, REALS, POINTWISE | EXACT},
    {"tanh_backward", .dtypes = INEXACT, .binary = tanh_backward},
    {"gelu", lower_gelu, FLOATS, POINTWISE},
    {"gelu_backward", lower_gelu_backward, FLOATS, POINTWISE},
    {0},
};
