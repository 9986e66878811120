// sync_batch_normalization.c: the steps of SyncBatchNorm.
//
// The ranks exchange statistics between the steps. Those are always in the compute dtype.
#include "ops/nn/channel_normalization.h"

// batch_norm_stats(Tensor input, float eps) -> (Tensor, Tensor)
static Val lower_batch_norm_stats(Builder *b, Args *args) {
  Val input = arg_norm_input(b, args, 0);
  Standardized s = standardize_batch(b, input, arg_as(args, 1, dtype_compute(val_dtype(input))));
  return val_tuple(b, VALS(v_flatten(b, s.mean), v_flatten(b, s.rstd)));
}

static Val gather_stats(Builder *b, Args *args, Val counts) {
  Val input = arg_norm_input(b, args, 0);
  DType compute = dtype_compute(val_dtype(input));
  Val means = arg_as(args, 1, compute), rstds = arg_as(args, 2, compute), eps = arg_as(args, 6, compute);
  REQUIRE(b,
          val_rank(means) == 2 && size_eq(b, val_size(b, means, CHANNEL), val_size(b, input, CHANNEL)) &&
              shape_eq(b, val_shape(means), val_shape(rstds)),
          "mean and invstd must have a row for each rank and a column for each channel of %s, but got %s and %s",
          shape_text(b, val_shape(input)), shape_text(b, val_shape(means)), shape_text(b, val_shape(rstds)));
  counts = v_expand(b, v_cast(b, counts, compute), SHAPE(val_size(b, means, 0)));
  Val total = v_sum(b, counts, DIM_BIT(0)), shares = v_along(b, v_div(b, counts, total), 0, 2);
  // A rank with no elements sends zeros, which stand for an infinite variance.
  Val has_any = v_gt(b, shares, v_like(b, shares, 0));
  Val mean = v_sum(b, v_keep(b, has_any, v_mul(b, shares, means)), DIM_BIT(0));
  Val within = v_max(b, v_sub(b, v_reciprocal(b, v_square(b, rstds)), eps), v_like(b, eps, 0));
  Val spreads = v_add(b, within, v_square(b, v_sub(b, means, mean)));
  Val variance = v_sum(b, v_keep(b, has_any, v_mul(b, shares, spreads)), DIM_BIT(0));
  if (builder_failed(b)) return val_poison();
  Standardized whole = {v_along(b, mean, CHANNEL, val_rank(input)), v_along(b, variance, CHANNEL, val_rank(input))};
  update_running_over(b, args, 3, 5, input, whole, total);
  return val_tuple(b, VALS(mean, v_rsqrt(b, v_add(b, variance, eps))));
}

// batch_norm_gather_stats(Tensor input, Tensor mean, Tensor invstd, Tensor? running_mean, Tensor? running_var,
//     float momentum, float eps, int count) -> (Tensor, Tensor)
static Val lower_batch_norm_gather_stats(Builder *b, Args *args) {
  return gather_stats(b, args, v_size(b, arg_size(args, 7), DTYPE_F32));
}

// batch_norm_gather_stats_with_counts: the same, but the last argument is a tensor with a count for each rank.
static Val lower_batch_norm_gather_stats_with_counts(Builder *b, Args *args) {
  return gather_stats(b, args, arg_tensor(args, 7));
}

// batch_norm_elemt(Tensor input, Tensor? weight, Tensor? bias, Tensor mean, Tensor invstd, float eps) -> Tensor
static Val lower_batch_norm_elemt(Builder *b, Args *args) {
  Val input = arg_norm_input(b, args, 0), centred = v_sub(b, v_widen(b, input), arg_per_channel(b, args, 3, input));
  return apply_affine(b, args, input, v_mul(b, centred, arg_per_channel(b, args, 4, input)));
}

// batch_norm_backward_reduce(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, Tensor? weight, bool input_g,
//     bool weight_g, bool bias_g) -> (Tensor, Tensor, Tensor, Tensor)
static Val lower_batch_norm_backward_reduce(Builder *b, Args *args) {
  Val input = arg_norm_input(b, args, 1), grad = arg_output_gradient(b, args, input);
  Val centred = v_sub(b, v_widen(b, input), arg_per_channel(b, args, 2, input));
  Val sum = v_sum(b, grad, ~DIM_BIT(CHANNEL)), products = v_sum(b, v_mul(b, grad, centred), ~DIM_BIT(CHANNEL));
  DType parameters = arg_dtype_or(args, 4, val_dtype(grad));
  Val grad_weight = v_cast(b, v_mul(b, products, v_flatten(b, arg_per_channel(b, args, 3, input))), parameters);
  bool for_input = arg_bool(args, 5);
  return val_tuple(b, VALS(for_input ? sum : NULL, for_input ? products : NULL, arg_bool(args, 6) ? grad_weight : NULL,
                           arg_bool(args, 7) ? v_cast(b, sum, parameters) : NULL));
}

// batch_norm_backward_elemt(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, Tensor? weight, Tensor sum_dy,
//     Tensor sum_dy_xmu, Tensor count) -> Tensor
static Val lower_batch_norm_backward_elemt(Builder *b, Args *args) {
  Val input = arg_norm_input(b, args, 1), grad = arg_output_gradient(b, args, input),
      weight = arg_per_channel(b, args, 4, input);
  Val centred = v_sub(b, v_widen(b, input), arg_per_channel(b, args, 2, input)),
      rstd = arg_per_channel(b, args, 3, input);
  Val counts = arg_as(args, 7, val_dtype(grad)), total = v_sum(b, counts, dims_below(val_rank(counts)));
  Val slope = v_mul(b, v_square(b, rstd), v_div(b, arg_per_channel(b, args, 6, input), total));
  Val projected =
      v_sub(b, v_sub(b, grad, v_div(b, arg_per_channel(b, args, 5, input), total)), v_mul(b, centred, slope));
  Val grad_input = v_mul(b, projected, weight ? v_mul(b, rstd, weight) : rstd);
  return result_in_format_of(args, v_cast(b, grad_input, val_dtype(input)), 1);
}

const OpDef sync_batch_normalization_ops[] = {
    {"batch_norm_stats", lower_batch_norm_stats, FLOATS},
    {"batch_norm_gather_stats", lower_batch_norm_gather_stats, FLOATS},
    {"batch_norm_gather_stats_with_counts", lower_batch_norm_gather_stats_with_counts, FLOATS},
    {"batch_norm_elemt", lower_batch_norm_elemt, FLOATS},
    {"batch_norm_backward_reduce", lower_batch_norm_backward_reduce, FLOATS},
    {"batch_norm_backward_elemt", lower_batch_norm_backward_elemt, FLOATS},
    {0},
};
