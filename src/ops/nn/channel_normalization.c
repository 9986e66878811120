// channel_normalization.c: batch and group normalization, whose parameters have one element for each channel.
//
// Half types are computed in f32. Their parameters may be f32, and the saved statistics then are too.
#include "lowering/args.h"
#include "ops/nn/normalization.h"

enum { BATCH, CHANNEL };
static const DimSet POSITIONS = ~(DIM_BIT(BATCH) | DIM_BIT(CHANNEL));

// A vector over the channels of x, in the compute dtype and ready to broadcast; NULL for None.
static Val per_channel(Builder *b, Args *args, int index, Val x) {
  Val vector = arg_optional(args, index);
  if (!vector) return NULL;
  REQUIRE(b, size_eq(b, shape_numel(b, val_shape(vector)), val_size(b, x, CHANNEL)),
          "expected one element for each of %lld channels, but got a tensor of shape %s",
          (long long)size_example(val_size(b, x, CHANNEL)), shape_text(b, val_shape(vector)));
  if (val_dtype(vector) != dtype_compute(val_dtype(x))) check_same_dtype(b, x, vector);
  return v_along(b, v_flatten(b, v_widen(b, vector)), CHANNEL, val_rank(x));
}

// The dtype of count consecutive parameters, or that of x if all are None.
static DType parameter_dtype(Builder *b, Args *args, int first, int count, Val x) {
  DType dtype = DTYPE_NONE;
  for (int i = first; i < first + count; i++) {
    if (dtype != DTYPE_NONE && arg_dtype_or(args, i, dtype) != dtype)
      builder_fail(b, ERR_RUNTIME, "the parameters must have one dtype, but got %s and %s", dtype_name(dtype),
                   dtype_name(arg_dtype(args, i)));
    dtype = arg_dtype_or(args, i, dtype);
  }
  return dtype == DTYPE_NONE ? val_dtype(x) : dtype;
}

static Val read_input(Builder *b, Args *args, int index) {
  Val x = arg_tensor(args, index);
  REQUIRE(b, val_rank(x) >= 2, "expected an input of at least 2 dimensions, but got %s", shape_text(b, val_shape(x)));
  return x;
}

// Applies the weight and the bias, which follow the input.
static Val finish(Builder *b, Args *args, Val input, Val normalized) {
  Val weight = per_channel(b, args, 1, input), bias = per_channel(b, args, 2, input);
  if (weight) normalized = v_mul(b, normalized, weight);
  if (bias) normalized = v_add(b, normalized, bias);
  return result_in_format_of(args, v_cast(b, normalized, val_dtype(input)), 0);
}

static Val as_vector(Builder *b, Val x, DType dtype) { return v_cast(b, v_flatten(b, x), dtype); }

// The running mean is the argument at the index, and the running variance follows it.
static void update_running_over(Builder *b, Args *args, int index, int momentum, Val input, Standardized batch,
                                Val count) {
  Val observed[] = {batch.mean, v_mul(b, batch.variance, v_div(b, count, v_plus(b, count, -1)))};
  for (int i = 0; i < 2; i++) {
    Val running = per_channel(b, args, index + i, input);
    if (!running) continue;
    Val share = arg_as(args, momentum, val_dtype(count));
    running = v_add(b, v_mul(b, share, observed[i]), v_mul(b, v_from(b, 1, share), running));
    Val old = arg_tensor(args, index + i);
    arg_write(args, index + i, v_reshape(b, v_cast(b, running, val_dtype(old)), val_shape(old)));
  }
}

static void update_running(Builder *b, Args *args, int index, int momentum, Val input, Standardized batch) {
  Val count = v_size(b, shape_count(b, val_shape(input), ~DIM_BIT(CHANNEL)), val_dtype(batch.mean));
  update_running_over(b, args, index, momentum, input, batch, count);
}

static Standardized standardize_batch(Builder *b, Val input, Val eps) {
  if (size_is(b, shape_numel(b, val_shape(input)), 0))
    builder_fail(b, ERR_RUNTIME, "input tensor must have at least one element, but got input_sizes = %s",
                 shape_text(b, val_shape(input)));
  return standardize(b, input, ~DIM_BIT(CHANNEL), eps);
}

// The running mean is argument 3, and the running variance follows it.
static Standardized standardize_by_running(Builder *b, Args *args, Val input, Val eps) {
  Standardized s = {per_channel(b, args, 3, input), per_channel(b, args, 4, input)};
  if (!s.mean || !s.variance)
    s.mean = s.variance = builder_fail(b, ERR_VALUE, "running_mean and running_var must be defined in evaluation mode");
  s.rstd = v_rsqrt(b, v_add(b, s.variance, eps));
  s.normalized = v_mul(b, v_sub(b, v_widen(b, input), s.mean), s.rstd);
  return s;
}

// The momentum is the argument at the index, and eps follows it. The last result is the reserve of some overloads.
static Vals batch_norm(Builder *b, Args *args, bool has_running, bool training, int momentum) {
  Val input = read_input(b, args, 0), eps = arg_as(args, momentum + 1, dtype_compute(val_dtype(input)));
  DType saved = parameter_dtype(b, args, 1, has_running ? 4 : 2, input);
  Standardized s = training ? standardize_batch(b, input, eps) : standardize_by_running(b, args, input, eps);
  if (training && has_running) update_running(b, args, 3, momentum, input, s);
  Val none = v_full(b, saved, SHAPE(size_const(b, 0)), 0);
  return val_items(
      b, val_tuple(b, VALS(finish(b, args, input, s.normalized), training ? as_vector(b, s.mean, saved) : none,
                           training ? as_vector(b, s.rstd, saved) : none, v_cast(b, none, DTYPE_U8))));
}

static Val without_reserve(Builder *b, Vals results) {
  return builder_failed(b) ? val_poison() : val_tuple(b, (Vals){3, results.items});
}

// native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,
//     bool training, float momentum, float eps) -> (Tensor, Tensor, Tensor)
static Val lower_batch_norm(Builder *b, Args *args) {
  return without_reserve(b, batch_norm(b, args, true, arg_bool(args, 5), 6));
}

// _native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum,
//     float eps) -> (Tensor, Tensor, Tensor)
static Val lower_batch_norm_no_stats(Builder *b, Args *args) {
  REQUIRE(b, arg_bool(args, 3), "evaluation mode needs running statistics");
  return without_reserve(b, batch_norm(b, args, false, true, 4));
}

// _batch_norm_with_update(Tensor input, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var,
//     float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor)
static Val lower_batch_norm_with_update(Builder *b, Args *args) {
  return val_tuple(b, batch_norm(b, args, true, true, 5));
}

// _batch_norm_no_update: the same arguments.
static Val lower_batch_norm_no_update(Builder *b, Args *args) {
  return val_tuple(b, batch_norm(b, args, true, false, 5));
}

// batch_norm_update_stats(Tensor input, Tensor? running_mean, Tensor? running_var, float momentum) -> (Tensor, Tensor)
static Val lower_batch_norm_update_stats(Builder *b, Args *args) {
  Val input = read_input(b, args, 0);
  Standardized s = standardize_batch(b, input, v_float(b, dtype_compute(val_dtype(input)), 0));
  update_running(b, args, 1, 3, input, s);
  DType saved = parameter_dtype(b, args, 1, 2, input);
  return val_tuple(b, VALS(as_vector(b, s.mean, saved), as_vector(b, s.variance, saved)));
}

// The gradient of standardization over dims, but for the factor rstd.
static Val project(Builder *b, Val grad, Val normalized, DimSet dims) {
  Val along = v_mul(b, normalized, v_mean_keepdim(b, v_mul(b, grad, normalized), dims));
  return v_sub(b, v_sub(b, grad, v_mean_keepdim(b, grad, dims)), along);
}

// grad_out, which is the first argument, in the compute dtype.
static Val read_gradient(Builder *b, Args *args, Val input) {
  Val grad = arg_tensor(args, 0);
  REQUIRE(b, shape_eq(b, val_shape(grad), val_shape(input)), "grad_out has shape %s, but the input has shape %s",
          shape_text(b, val_shape(grad)), shape_text(b, val_shape(input)));
  return v_conform(b, v_cast(b, grad, dtype_compute(val_dtype(input))), val_shape(input));
}

// The input is argument 1 and the output mask argument 9.
static Val gradients(Builder *b, Args *args, Val grad_input, Val weight_terms, Val bias_terms, DType parameters) {
  Val grads[] = {result_in_format_of(args, v_cast(b, grad_input, arg_dtype(args, 1)), 1),
                 v_cast(b, v_sum(b, weight_terms, ~DIM_BIT(CHANNEL)), parameters),
                 v_cast(b, v_sum(b, bias_terms, ~DIM_BIT(CHANNEL)), parameters)};
  for (int i = 0; i < 3; i++)
    if (!arg_wants(args, 9, i)) grads[i] = NULL;
  return val_tuple(b, (Vals){3, grads});
}

// The gradient cancels too much to bear statistics that were saved in a half type. Where one is the rounding of the
// exact statistic, as it is unless the caller made it up, the exact one takes its place. That costs nothing in a
// program that holds the forward pass too, since XLA finds the same sums there.
static Val unround(Builder *b, Val saved, Val exact) {
  return v_select(b, v_le(b, v_abs(b, v_sub(b, saved, exact)), v_times(b, v_abs(b, exact), 0x1p-7)), exact, saved);
}

// native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, Tensor? running_var,
//     Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
static Val lower_batch_norm_backward(Builder *b, Args *args) {
  Val input = read_input(b, args, 1), grad = read_gradient(b, args, input), weight = per_channel(b, args, 2, input);
  bool training = arg_bool(args, 7);
  Standardized s = {0};
  if (training) {
    s = (Standardized){per_channel(b, args, 5, input), .rstd = per_channel(b, args, 6, input)};
    REQUIRE(b, s.mean && s.rstd, "save_mean and save_invstd must be defined in training mode");
    if (dtype_in(arg_dtype(args, 5), HALVES)) {
      Standardized exact = standardize(b, input, ~DIM_BIT(CHANNEL), arg_as(args, 8, val_dtype(grad)));
      s = (Standardized){unround(b, s.mean, exact.mean), .rstd = unround(b, s.rstd, exact.rstd)};
    }
    s.normalized = v_mul(b, v_sub(b, v_widen(b, input), s.mean), s.rstd);
  } else {
    s = standardize_by_running(b, args, input, arg_as(args, 8, val_dtype(grad)));
  }
  Val projected = training ? project(b, grad, s.normalized, ~DIM_BIT(CHANNEL)) : grad;
  Val grad_input = v_mul(b, projected, weight ? v_mul(b, s.rstd, weight) : s.rstd);
  DType parameters = arg_dtype_or(args, 2, arg_dtype(args, training ? 5 : 3));
  if (builder_failed(b)) return val_poison();
  return gradients(b, args, grad_input, v_mul(b, grad, s.normalized), grad, parameters);
}

// SyncBatchNorm takes batch normalization in steps, and the ranks exchange statistics between them. Those are always in
// the compute dtype.

// batch_norm_stats(Tensor input, float eps) -> (Tensor, Tensor)
static Val lower_batch_norm_stats(Builder *b, Args *args) {
  Val input = read_input(b, args, 0);
  Standardized s = standardize_batch(b, input, arg_as(args, 1, dtype_compute(val_dtype(input))));
  return val_tuple(b, VALS(v_flatten(b, s.mean), v_flatten(b, s.rstd)));
}

static Val gather_stats(Builder *b, Args *args, Val counts) {
  Val input = read_input(b, args, 0);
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
  Val input = read_input(b, args, 0), centred = v_sub(b, v_widen(b, input), per_channel(b, args, 3, input));
  return finish(b, args, input, v_mul(b, centred, per_channel(b, args, 4, input)));
}

// batch_norm_backward_reduce(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, Tensor? weight, bool input_g,
//     bool weight_g, bool bias_g) -> (Tensor, Tensor, Tensor, Tensor)
static Val lower_batch_norm_backward_reduce(Builder *b, Args *args) {
  Val input = read_input(b, args, 1), grad = read_gradient(b, args, input);
  Val centred = v_sub(b, v_widen(b, input), per_channel(b, args, 2, input));
  Val sum = v_sum(b, grad, ~DIM_BIT(CHANNEL)), products = v_sum(b, v_mul(b, grad, centred), ~DIM_BIT(CHANNEL));
  DType parameters = arg_dtype_or(args, 4, val_dtype(grad));
  Val grad_weight = v_cast(b, v_mul(b, products, v_flatten(b, per_channel(b, args, 3, input))), parameters);
  bool for_input = arg_bool(args, 5);
  return val_tuple(b, VALS(for_input ? sum : NULL, for_input ? products : NULL, arg_bool(args, 6) ? grad_weight : NULL,
                           arg_bool(args, 7) ? v_cast(b, sum, parameters) : NULL));
}

// batch_norm_backward_elemt(Tensor grad_out, Tensor input, Tensor mean, Tensor invstd, Tensor? weight, Tensor sum_dy,
//     Tensor sum_dy_xmu, Tensor count) -> Tensor
static Val lower_batch_norm_backward_elemt(Builder *b, Args *args) {
  Val input = read_input(b, args, 1), grad = read_gradient(b, args, input), weight = per_channel(b, args, 4, input);
  Val centred = v_sub(b, v_widen(b, input), per_channel(b, args, 2, input)), rstd = per_channel(b, args, 3, input);
  Val counts = arg_as(args, 7, val_dtype(grad)), total = v_sum(b, counts, dims_below(val_rank(counts)));
  Val slope = v_mul(b, v_square(b, rstd), v_div(b, per_channel(b, args, 6, input), total));
  Val projected = v_sub(b, v_sub(b, grad, v_div(b, per_channel(b, args, 5, input), total)), v_mul(b, centred, slope));
  Val grad_input = v_mul(b, projected, weight ? v_mul(b, rstd, weight) : rstd);
  return result_in_format_of(args, v_cast(b, grad_input, val_dtype(input)), 1);
}

// Group normalization sums over each channel's positions first, and pools the channels of a group afterwards. Only
// those small sums are split into groups, so the input can stay in whichever layout the convolutions around it prefer.

// [group, channel within it]. N is the argument at the index, and C, HxW and the number of groups follow it.
static Shape read_groups(Builder *b, Args *args, int index, Val x) {
  int64_t groups = arg_int(args, index + 3), channels = size_pin(b, val_size(b, x, CHANNEL));
  if (groups <= 0 || channels % groups != 0) {
    builder_fail(b, ERR_RUNTIME,
                 "Expected number of channels in input to be divisible by num_groups, but got input of shape %s and "
                 "num_groups=%lld",
                 shape_text(b, val_shape(x)), (long long)groups);
    return SCALAR_SHAPE;
  }
  Shape have = SHAPE(val_size(b, x, BATCH), val_size(b, x, CHANNEL), shape_count(b, val_shape(x), ~dims_below(2)));
  Shape stated = SHAPE(arg_size(args, index), arg_size(args, index + 1), arg_size(args, index + 2));
  if (!shape_eq(b, have, stated))
    builder_fail(b, ERR_RUNTIME, "N, C and HxW of %s do not fit an input of shape %s", shape_text(b, stated),
                 shape_text(b, val_shape(x)));
  return shape_of_ints(b, 2, (int64_t[]){groups, channels / groups});
}

// From [batch, channel, 1, ...] to [batch, group, channel within it].
static Val split_channels(Builder *b, Val x, Shape groups) {
  x = v_squeeze(b, x, dims_below(val_rank(x)) & ~dims_below(2));
  return v_split(b, v_unpad(b, x, DIM_BIT(CHANNEL)), CHANNEL, groups);
}

// From [batch, channel, 1, ...] to the mean of each group, [batch, group].
static Val pool_channels(Builder *b, Val x, Shape groups) {
  return v_squeeze(b, v_mean_keepdim(b, split_channels(b, x, groups), DIM_BIT(2)), DIM_BIT(2));
}

// From one element for each sample and group to [batch, channel, 1, ...], ready to broadcast against the input.
static Val for_channels(Builder *b, Val x, Shape groups, Val input) {
  x = v_reshape(b, x, SHAPE(val_size(b, input, BATCH), groups.dims[0], size_const(b, 1)));
  x = v_expand_loosely(b, x, shape_insert(b, groups, 0, val_size(b, input, BATCH)));
  return v_unsqueeze_dims(b, v_merge(b, x, 1, 2), dims_below(val_rank(input)) & ~dims_below(2));
}

// native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW, int group, float eps)
//     -> (Tensor, Tensor, Tensor)
static Val lower_group_norm(Builder *b, Args *args) {
  Val input = read_input(b, args, 0);
  Shape groups = read_groups(b, args, 3, input);
  if (builder_failed(b)) return val_poison();
  // A group's variance is that within its channels plus that between them.
  Moments within = moments(b, input, POSITIONS),
          between = moments(b, split_channels(b, within.mean, groups), DIM_BIT(2));
  Val variance = v_add(b, pool_channels(b, within.variance, groups), v_squeeze(b, between.variance, DIM_BIT(2)));
  Val x = v_widen(b, input), mean = v_squeeze(b, between.mean, DIM_BIT(2)),
      centre = for_channels(b, mean, groups, input);
  Val rstd = v_rsqrt(b, v_add(b, variance, arg_as(args, 7, val_dtype(x))));
  Val normalized = v_mul(b, v_sub(b, x, centre), for_channels(b, rstd, groups, input));
  DType saved = parameter_dtype(b, args, 1, 2, input);
  return val_tuple(b, VALS(finish(b, args, input, normalized), v_cast(b, mean, saved), v_cast(b, rstd, saved)));
}

// native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, SymInt N,
//     SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
static Val lower_group_norm_backward(Builder *b, Args *args) {
  Val input = read_input(b, args, 1), grad = read_gradient(b, args, input), weight = per_channel(b, args, 4, input);
  Shape groups = read_groups(b, args, 5, input);
  if (builder_failed(b)) return val_poison();
  DType compute = val_dtype(grad);
  if (!weight) weight = v_float(b, compute, 1);
  Val mean = for_channels(b, arg_as(args, 2, compute), groups, input);
  Val rstd = for_channels(b, arg_as(args, 3, compute), groups, input);
  Val x = v_widen(b, input), centred = v_sub(b, x, mean);

  // A half type leaves f32 enough bits to take the mean out after the sum, and XLA then makes both sums in one pass.
  bool centres_late = dtype_in(val_dtype(input), HALVES);
  Val products = v_sum_keepdim(b, v_mul(b, grad, centres_late ? x : centred), POSITIONS);
  // Without the barrier XLA joins these to the later sums over the batch, and reads the gradient again for those.
  const Val *own = v_barrier(b, VALS(products, v_sum_keepdim(b, grad, POSITIONS))).items;
  products = centres_late ? v_sub(b, own[0], v_mul(b, mean, own[1])) : own[0];
  Val sums[] = {v_mul(b, products, rstd), own[1]}, means[2];
  Val positions = v_size(b, shape_count(b, val_shape(input), POSITIONS), compute);
  for (int i = 0; i < 2; i++)
    means[i] = for_channels(b, v_div(b, pool_channels(b, v_mul(b, sums[i], weight), groups), positions), groups, input);
  Val projected = v_sub(b, v_sub(b, v_mul(b, grad, weight), means[1]), v_mul(b, centred, v_mul(b, rstd, means[0])));
  return gradients(b, args, v_mul(b, projected, rstd), sums[0], sums[1], arg_dtype_or(args, 4, arg_dtype(args, 2)));
}

const OpDef channel_normalization_ops[] = {
    {"native_batch_norm", lower_batch_norm, FLOATS},
    {"_native_batch_norm_legit", lower_batch_norm, FLOATS},
    {"_native_batch_norm_legit.no_stats", lower_batch_norm_no_stats, FLOATS},
    {"_batch_norm_with_update", lower_batch_norm_with_update, FLOATS},
    {"_batch_norm_no_update", lower_batch_norm_no_update, FLOATS},
    {"batch_norm_update_stats", lower_batch_norm_update_stats, FLOATS},
    {"native_batch_norm_backward", lower_batch_norm_backward, FLOATS},
    {"batch_norm_backward", lower_batch_norm_backward, FLOATS},
    {"batch_norm_stats", lower_batch_norm_stats, FLOATS},
    {"batch_norm_gather_stats", lower_batch_norm_gather_stats, FLOATS},
    {"batch_norm_gather_stats_with_counts", lower_batch_norm_gather_stats_with_counts, FLOATS},
    {"batch_norm_elemt", lower_batch_norm_elemt, FLOATS},
    {"batch_norm_backward_reduce", lower_batch_norm_backward_reduce, FLOATS},
    {"batch_norm_backward_elemt", lower_batch_norm_backward_elemt, FLOATS},
    {"native_group_norm", lower_group_norm, FLOATS},
    {"native_group_norm_backward", lower_group_norm_backward, FLOATS},
    {0},
};
