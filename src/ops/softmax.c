// softmax.c: softmax and its relatives. Half types are computed in f32.
#include "ops/softmax.h"

#include <math.h>

#include "ops/args.h"

// x - max(x) along dim, so that exp cannot overflow.
static Val below_peak(Builder *b, Val x, int dim) {
  Val wide = v_widen(b, x);
  return v_sub(b, wide, v_max_keepdim(b, wide, DIM_BIT(dim)));
}

static Val softmax(Builder *b, Val x, int dim) {
  Val e = v_exp(b, below_peak(b, x, dim));
  return v_div(b, e, v_sum_keepdim(b, e, DIM_BIT(dim)));
}

Val softmax_or_zeros(Builder *b, Val x, int dim) {
  Val peak = v_max_keepdim(b, v_widen(b, x), DIM_BIT(dim));
  return v_keep(b, v_ne(b, peak, v_like(b, peak, -INFINITY)), softmax(b, x, dim));
}

static DType result_dtype(Args *args) { return arg_bool(args, 2) ? DTYPE_F32 : arg_dtype(args, 0); }

// _softmax(Tensor self, int dim, bool half_to_float) -> Tensor
static Val lower_softmax(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0);
  return v_cast(b, softmax(b, x, arg_dim(args, 1, val_rank(x))), result_dtype(args));
}

// _log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor
static Val lower_log_softmax(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0);
  int dim = arg_dim(args, 1, val_rank(x));
  Val shifted = below_peak(b, x, dim);
  return v_cast(b, v_sub(b, shifted, v_log(b, v_sum_keepdim(b, v_exp(b, shifted), DIM_BIT(dim)))), result_dtype(args));
}

// _softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor
static Val lower_softmax_backward(Builder *b, Args *args) {
  Val grad = v_widen(b, arg_tensor(args, 0)), output = v_widen(b, arg_tensor(args, 1));
  Val expected = v_sum_keepdim(b, v_mul(b, grad, output), DIM_BIT(arg_dim(args, 2, val_rank(grad))));
  return v_cast(b, v_mul(b, output, v_sub(b, grad, expected)), arg_dtype(args, 3));
}

// _log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype) -> Tensor
static Val lower_log_softmax_backward(Builder *b, Args *args) {
  Val grad = v_widen(b, arg_tensor(args, 0)), output = v_widen(b, arg_tensor(args, 1));
  Val total = v_sum_keepdim(b, grad, DIM_BIT(arg_dim(args, 2, val_rank(grad))));
  return v_cast(b, v_sub(b, grad, v_mul(b, v_exp(b, output), total)), arg_dtype(args, 3));
}

const OpDef softmax_ops[] = {
    {"_softmax", lower_softmax, FLOATS},
    {"_log_softmax", lower_log_softmax, FLOATS},
    {"_softmax_backward_data", lower_softmax_backward, FLOATS},
    {"_log_softmax_backward_data", lower_log_softmax_backward, FLOATS},
    {0},
};
