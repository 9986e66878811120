// random.c: dropout, and tensors filled from a distribution.
#include "ops/random.h"

Val dropout_mask(Builder *b, Args *args, int probability, Val key, Shape shape) {
  return v_ge(b, v_uniform(b, key, 0, shape, DTYPE_F32), arg_as(args, probability, DTYPE_F32));
}

Val dropout_apply(Builder *b, Args *args, int probability, Val x, Val mask) {
  DType compute = dtype_compute(val_dtype(x));
  Val scale = arg_equals(args, probability, 1) ? v_float(b, compute, 0)
                                               : v_reciprocal(b, v_from(b, 1, arg_as(args, probability, compute)));
  return v_mul(b, v_widen(b, x), v_keep(b, mask, scale));
}

// native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)
static Val lower_native_dropout(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0);
  REQUIRE(b, arg_within(args, 1, 0, 1), "dropout probability has to be between 0 and 1, but got %g",
          arg_example(args, 1));
  if (!arg_int_or(args, 2, true)) return val_tuple(b, VALS(x, v_full(b, DTYPE_BOOL, val_shape(x), 1)));
  Val mask = dropout_mask(b, args, 1, arg_random_key(args), val_shape(x));
  Val output = v_cast(b, dropout_apply(b, args, 1, x, mask), val_dtype(x));
  return val_tuple(b, VALS(result_like(args, output, 0), result_like(args, mask, 0)));
}

// native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor
static Val lower_native_dropout_backward(Builder *b, Args *args) {
  Operands in = args_operands(args, 1);
  return operands_round(b, in, v_mul(b, in.x, v_keep(b, arg_tensor(args, 1), arg_as(args, 2, in.compute))));
}

// bernoulli_.float(Tensor(a!) self, float p=0.5, *, Generator? generator=None) -> Tensor(a!)
static Val lower_bernoulli(Builder *b, Args *args) {
  REQUIRE(b, arg_within(args, 1, 0, 1), "expects p to be in [0, 1], but got p=%g", arg_example(args, 1));
  Val draws = v_uniform(b, arg_random_key(args), 0, arg_shape(args, 0), DTYPE_F32);
  return v_cast(b, v_lt(b, draws, arg_as(args, 1, DTYPE_F32)), arg_dtype(args, 0));
}

// normal_(Tensor(a!) self, float mean=0, float std=1, *, Generator? generator=None) -> Tensor(a!)
static Val lower_normal(Builder *b, Args *args) {
  REQUIRE(b, !arg_below(args, 2, 0), "expects std >= 0.0, but found std %g", arg_example(args, 2));
  DType dtype = arg_dtype(args, 0), compute = dtype_compute(dtype);
  Val draws = v_normal(b, arg_random_key(args), 0, arg_shape(args, 0), compute);
  return v_cast(b, v_add(b, v_mul(b, draws, arg_as(args, 2, compute)), arg_as(args, 1, compute)), dtype);
}

// uniform_(Tensor(a!) self, float from=0, float to=1, *, Generator? generator=None) -> Tensor(a!)
static Val lower_uniform(Builder *b, Args *args) {
  DType dtype = arg_dtype(args, 0), compute = dtype_compute(dtype);
  Val from = arg_scalar(args, 1, compute), to = arg_scalar(args, 2, compute);
  Val draws = v_uniform(b, arg_random_key(args), 0, arg_shape(args, 0), compute);
  Val values = v_cast(b, v_add(b, v_mul(b, draws, v_sub(b, to, from)), from), dtype);
  // Rounding can reach the open end of the range.
  return v_select(b, v_eq(b, values, v_cast(b, to, dtype)), v_cast(b, from, dtype), values);
}

const OpDef random_ops[] = {
    {"native_dropout", lower_native_dropout, FLOATS, RANDOM},
    {"native_dropout_backward", lower_native_dropout_backward, FLOATS, POINTWISE},
    {"bernoulli_.float", lower_bernoulli, BOOLS | REALS, RANDOM},
    {"normal_", lower_normal, FLOATS, RANDOM},
    {"uniform_", lower_uniform, FLOATS, RANDOM},
    {0},
};
