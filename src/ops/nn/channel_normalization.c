// channel_normalization.c: what batch and group normalization share.
#include "ops/nn/channel_normalization.h"

Val arg_norm_input(Builder *b, Args *args, int index) {
  Val x = arg_tensor(args, index);
  REQUIRE(b, val_rank(x) >= 2, "expected an input of at least 2 dimensions, but got %s", shape_text(b, val_shape(x)));
  return x;
}

Val arg_per_channel(Builder *b, Args *args, int index, Val x) {
  Val vector = arg_optional(args, index);
  if (!vector) return NULL;
  REQUIRE(b, size_eq(b, shape_numel(b, val_shape(vector)), val_size(b, x, CHANNEL)),
          "expected one element for each of %lld channels, but got a tensor of shape %s",
          (long long)size_example(val_size(b, x, CHANNEL)), shape_text(b, val_shape(vector)));
  if (val_dtype(vector) != dtype_compute(val_dtype(x))) check_same_dtype(b, x, vector);
  return v_along(b, v_flatten(b, v_widen(b, vector)), CHANNEL, val_rank(x));
}

DType parameter_dtype(Builder *b, Args *args, int first, int count, Val x) {
  DType dtype = DTYPE_NONE;
  for (int i = first; i < first + count; i++) {
    if (dtype != DTYPE_NONE && arg_dtype_or(args, i, dtype) != dtype)
      builder_fail(b, ERR_RUNTIME, "the parameters must have one dtype, but got %s and %s", dtype_name(dtype),
                   dtype_name(arg_dtype(args, i)));
    dtype = arg_dtype_or(args, i, dtype);
  }
  return dtype == DTYPE_NONE ? val_dtype(x) : dtype;
}

Val apply_affine(Builder *b, Args *args, Val input, Val normalized) {
  Val weight = arg_per_channel(b, args, 1, input), bias = arg_per_channel(b, args, 2, input);
  if (weight) normalized = v_mul(b, normalized, weight);
  if (bias) normalized = v_add(b, normalized, bias);
  return result_in_format_of(args, v_cast(b, normalized, val_dtype(input)), 0);
}

Standardized standardize_batch(Builder *b, Val input, Val eps) {
  if (size_is(b, shape_numel(b, val_shape(input)), 0))
    builder_fail(b, ERR_RUNTIME, "input tensor must have at least one element, but got input_sizes = %s",
                 shape_text(b, val_shape(input)));
  return standardize(b, input, ~DIM_BIT(CHANNEL), eps);
}

void update_running_over(Builder *b, Args *args, int index, int momentum, Val input, Standardized batch, Val count) {
  Val observed[] = {batch.mean, v_mul(b, batch.variance, v_div(b, count, v_plus(b, count, -1)))};
  for (int i = 0; i < 2; i++) {
    Val running = arg_per_channel(b, args, index + i, input);
    if (!running) continue;
    Val share = arg_as(args, momentum, val_dtype(count));
    running = v_add(b, v_mul(b, share, observed[i]), v_mul(b, v_from(b, 1, share), running));
    Val old = arg_tensor(args, index + i);
    arg_write(args, index + i, v_reshape(b, v_cast(b, running, val_dtype(old)), val_shape(old)));
  }
}

Val arg_output_gradient(Builder *b, Args *args, Val input) {
  Val grad = arg_tensor(args, 0);
  REQUIRE(b, shape_eq(b, val_shape(grad), val_shape(input)), "grad_out has shape %s, but the input has shape %s",
          shape_text(b, val_shape(grad)), shape_text(b, val_shape(input)));
  return v_conform(b, v_cast(b, grad, dtype_compute(val_dtype(input))), val_shape(input));
}

Val affine_gradients(Builder *b, Args *args, Val grad_input, Val weight_terms, Val bias_terms, DType parameters) {
  Val grads[] = {result_in_format_of(args, v_cast(b, grad_input, arg_dtype(args, 1)), 1),
                 v_cast(b, v_sum(b, weight_terms, ~DIM_BIT(CHANNEL)), parameters),
                 v_cast(b, v_sum(b, bias_terms, ~DIM_BIT(CHANNEL)), parameters)};
  for (int i = 0; i < 3; i++)
    if (!arg_wants(args, 9, i)) grads[i] = NULL;
  return val_tuple(b, (Vals){3, grads});
}
