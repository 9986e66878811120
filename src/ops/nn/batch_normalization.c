// batch_normalization.c: batch normalization on one device.
#include "ops/nn/channel_normalization.h"

static Val as_vector(Builder *b, Val x, DType dtype) { return v_cast(b, v_flatten(b, x), dtype); }

static void update_running(Builder *b, Args *args, int index, int momentum, Val input, Standardized batch) {
  Val count = v_size(b, shape_count(b, val_shape(input), ~DIM_BIT(CHANNEL)), val_dtype(batch.mean));
  update_running_over(b, args, index, momentum, input, batch, count);
}

// The running mean is argument 3, and the running variance follows it.
static Standardized standardize_by_running(Builder *b, Args *args, Val input, Val eps) {
  Standardized s = {arg_per_channel(b, args, 3, input), arg_per_channel(b, args, 4, input)};
  if (!s.mean || !s.variance)
    s.mean = s.variance = builder_fail(b, ERR_VALUE, "running_mean and running_var must be defined in evaluation mode");
  s.rstd = v_rsqrt(b, v_add(b, s.variance, eps));
  s.normalized = v_mul(b, v_sub(b, v_widen(b, input), s.mean), s.rstd);
  return s;
}

// The momentum is the argument at the index, and eps follows it. The last result is the reserve of some overloads.
static Vals batch_norm(Builder *b, Args *args, bool has_running, bool training, int momentum) {
  Val input = arg_norm_input(b, args, 0), eps = arg_as(args, momentum + 1, dtype_compute(val_dtype(input)));
  DType saved = parameter_dtype(b, args, 1, has_running ? 4 : 2, input);
  Standardized s = training ? standardize_batch(b, input, eps) : standardize_by_running(b, args, input, eps);
  if (training && has_running) update_running(b, args, 3, momentum, input, s);
  Val none = v_full(b, saved, SHAPE(size_const(b, 0)), 0);
  return val_items(
      b, val_tuple(b, VALS(apply_affine(b, args, input, s.normalized), training ? as_vector(b, s.mean, saved) : none,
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
  Val input = arg_norm_input(b, args, 0);
  Standardized s = standardize_batch(b, input, v_float(b, dtype_compute(val_dtype(input)), 0));
  update_running(b, args, 1, 3, input, s);
  DType saved = parameter_dtype(b, args, 1, 2, input);
  return val_tuple(b, VALS(as_vector(b, s.mean, saved), as_vector(b, s.variance, saved)));
}

// The gradient of standardization over the batch, but for the factor rstd.
static Val project(Builder *b, Val grad, Val normalized) {
  DimSet dims = ~DIM_BIT(CHANNEL);
  Val along = v_mul(b, normalized, v_mean_keepdim(b, v_mul(b, grad, normalized), dims));
  return v_sub(b, v_sub(b, grad, v_mean_keepdim(b, grad, dims)), along);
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
  Val input = arg_norm_input(b, args, 1), grad = arg_output_gradient(b, args, input),
      weight = arg_per_channel(b, args, 2, input);
  bool training = arg_bool(args, 7);
  Standardized s = {0};
  if (training) {
    s = (Standardized){arg_per_channel(b, args, 5, input), .rstd = arg_per_channel(b, args, 6, input)};
    REQUIRE(b, s.mean && s.rstd, "save_mean and save_invstd must be defined in training mode");
    if (dtype_in(arg_dtype(args, 5), HALVES)) {
      Standardized exact = standardize(b, input, ~DIM_BIT(CHANNEL), arg_as(args, 8, val_dtype(grad)));
      s = (Standardized){unround(b, s.mean, exact.mean), .rstd = unround(b, s.rstd, exact.rstd)};
    }
    s.normalized = v_mul(b, v_sub(b, v_widen(b, input), s.mean), s.rstd);
  } else {
    s = standardize_by_running(b, args, input, arg_as(args, 8, val_dtype(grad)));
  }
  Val projected = training ? project(b, grad, s.normalized) : grad;
  Val grad_input = v_mul(b, projected, weight ? v_mul(b, s.rstd, weight) : s.rstd);
  DType parameters = arg_dtype_or(args, 2, arg_dtype(args, training ? 5 : 3));
  if (builder_failed(b)) return val_poison();
  return affine_gradients(b, args, grad_input, v_mul(b, grad, s.normalized), grad, parameters);
}

const OpDef batch_normalization_ops[] = {
    {"native_batch_norm", lower_batch_norm, FLOATS},
    {"_native_batch_norm_legit", lower_batch_norm, FLOATS},
    {"_native_batch_norm_legit.no_stats", lower_batch_norm_no_stats, FLOATS},
    {"_batch_norm_with_update", lower_batch_norm_with_update, FLOATS},
    {"_batch_norm_no_update", lower_batch_norm_no_update, FLOATS},
    {"batch_norm_update_stats", lower_batch_norm_update_stats, FLOATS},
    {"native_batch_norm_backward", lower_batch_norm_backward, FLOATS},
    {"batch_norm_backward", lower_batch_norm_backward, FLOATS},
    {0},
};
