// group_normalization.c: group normalization.
//
// It sums over each channel's positions first, and pools the channels of a group afterwards. Only those small sums are
// split into groups, so the input can stay in whichever layout the convolutions around it prefer.
#include "ops/nn/channel_normalization.h"

static const DimSet POSITIONS = ~(DIM_BIT(BATCH) | DIM_BIT(CHANNEL));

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
  Val input = arg_norm_input(b, args, 0);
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
  return val_tuple(b, VALS(apply_affine(b, args, input, normalized), v_cast(b, mean, saved), v_cast(b, rstd, saved)));
}

// native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, SymInt N,
//     SymInt C, SymInt HxW, int group, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
static Val lower_group_norm_backward(Builder *b, Args *args) {
  Val input = arg_norm_input(b, args, 1), grad = arg_output_gradient(b, args, input),
      weight = arg_per_channel(b, args, 4, input);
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
  return affine_gradients(b, args, v_mul(b, projected, rstd), sums[0], sums[1],
                          arg_dtype_or(args, 4, arg_dtype(args, 2)));
}

const OpDef group_normalization_ops[] = {
    {"native_group_norm", lower_group_norm, FLOATS},
    {"native_group_norm_backward", lower_group_norm_backward, FLOATS},
    {0},
};
