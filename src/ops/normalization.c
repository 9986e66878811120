// normalization.c: normalization layers. Half types are computed in f32.
#include "ops/args.h"

// The trailing dimensions of x that the normalized_shape at the index names.
static DimSet normalized_dims(Builder *b, Args *args, int index, Val x) {
  Shape wanted = arg_sizes(args, index);
  int leading = val_rank(x) - wanted.rank;
  if (wanted.rank > 0 && leading >= 0 && shape_eq(b, shape_without(val_shape(x), dims_below(leading)), wanted))
    return dims_below(val_rank(x)) & ~dims_below(leading);
  builder_fail(b, ERR_RUNTIME,
               "Given normalized_shape=%s, expected an input that ends in those sizes, but got one of size %s",
               shape_text(b, wanted), shape_text(b, val_shape(x)));
  return 0;
}

// A weight or bias over dims of x, in the compute dtype; NULL for None.
static Val affine_parameter(Builder *b, Args *args, int index, Val x, DimSet dims) {
  Val parameter = arg_optional(args, index);
  if (!parameter) return NULL;
  Shape wanted = shape_without(val_shape(x), ~dims);
  REQUIRE(b, shape_eq(b, val_shape(parameter), wanted), "Expected weight and bias of shape %s, but got one of shape %s",
          shape_text(b, wanted), shape_text(b, val_shape(parameter)));
  if (val_dtype(parameter) != dtype_compute(val_dtype(x))) check_same_dtype(b, x, parameter);
  return v_widen(b, parameter);
}

// native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps)
//     -> (Tensor, Tensor, Tensor)
static Val lower_layer_norm(Builder *b, Args *args) {
  Val input = arg_tensor(args, 0), x = v_widen(b, input);
  DimSet dims = normalized_dims(b, args, 1, x);
  Val weight = affine_parameter(b, args, 2, input, dims), bias = affine_parameter(b, args, 3, input, dims);

  Val mean = v_mean_keepdim(b, x, dims), centred = v_sub(b, x, mean);
  Val rstd = v_rsqrt(b, v_add(b, v_mean_keepdim(b, v_square(b, centred), dims), arg_as(args, 4, val_dtype(x))));
  Val y = v_mul(b, centred, rstd);
  if (weight) y = v_mul(b, y, weight);
  if (bias) y = v_add(b, y, bias);
  return val_tuple(b, VALS(v_cast(b, y, val_dtype(input)), mean, rstd));
}

// native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor mean, Tensor rstd,
//     Tensor? weight, Tensor? bias, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
static Val lower_layer_norm_backward(Builder *b, Args *args) {
  Val input = arg_tensor(args, 1), x = v_widen(b, input);
  DType compute = val_dtype(x);
  DimSet dims = normalized_dims(b, args, 2, x);
  Val grad = arg_as(args, 0, compute), rstd = arg_as(args, 4, compute),
      weight = affine_parameter(b, args, 5, input, dims);
  Val normalized = v_mul(b, v_sub(b, x, arg_as(args, 3, compute)), rstd);

  Val weighted = weight ? v_mul(b, grad, weight) : grad;
  Val along = v_mul(b, normalized, v_mean_keepdim(b, v_mul(b, weighted, normalized), dims));
  Val grad_input = v_mul(b, v_sub(b, v_sub(b, weighted, v_mean_keepdim(b, weighted, dims)), along), rstd);
  Val grads[] = {v_cast(b, grad_input, val_dtype(input)),
                 v_cast(b, v_sum(b, v_mul(b, grad, normalized), ~dims), arg_dtype_or(args, 5, val_dtype(input))),
                 v_cast(b, v_sum(b, grad, ~dims), arg_dtype_or(args, 6, val_dtype(input)))};
  Ints wanted = arg_ints(args, 7);
  for (int i = 0; i < 3; i++)
    if (i >= wanted.count || !wanted.items[i]) grads[i] = NULL;
  return val_tuple(b, (Vals){3, grads});
}

const OpDef normalization_ops[] = {
    {"native_layer_norm", lower_layer_norm, FLOATS},
    {"native_layer_norm_backward", lower_layer_norm_backward, FLOATS},
    {0},
};
