// padding.c: ops that add a border to a tensor.
#include "ops/nn/window.h"

// constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor
static Val lower_constant_pad(Builder *b, Args *args) {
  Val x = arg_tensor(args, 0), fill = arg_scalar(args, 2, val_dtype(x));
  Shape amounts = arg_sizes(args, 1);
  REQUIRE(b, amounts.rank % 2 == 0, "Length of pad must be even but instead it equals %d", amounts.rank);
  REQUIRE(b, amounts.rank / 2 <= val_rank(x), "Pad length is %d while the input has %d dimensions.", amounts.rank,
          val_rank(x));
  bool adds = false;
  for (int i = 0; i < amounts.rank; i += 2) {
    int dim = val_rank(x) - 1 - i / 2;
    Size before = amounts.dims[i], after = amounts.dims[i + 1], zero = size_const(b, 0);
    Size cropped = size_sub(b, zero, size_add(b, size_min(b, before, zero), size_min(b, after, zero)));
    REQUIRE(b, size_le(b, cropped, val_size(b, x, dim)), "negative padding removes more than all of dimension %d", dim);
    x = v_pad(b, x, dim, before, after, fill);
    adds |= size_example(before) > 0 || size_example(after) > 0;
  }
  // Where nothing is added, PyTorch clones a slice.
  return adds ? result_in_format_of(args, x, 0) : result_like(args, x, 0);
}

// For each element of a padded dimension, the index of the one that it copies.
static Val border_sources(Builder *b, Size size, Size before, Size after, bool reflects) {
  REQUIRE(
      b, !reflects || (size_lt(b, before, size) && size_lt(b, after, size)),
      "Padding size should be less than the corresponding input dimension, but got padding (%lld, %lld) for size %lld",
      (long long)size_example(before), (long long)size_example(after), (long long)size_example(size));
  Size length = size_add(b, size_add(b, size, before), after);
  REQUIRE(b, !size_is_negative(b, length), "the input is too small: padding leaves a size of %lld",
          (long long)size_example(length));
  DType dtype = dtype_promote(index_dtype(b, size), index_dtype(b, length));
  Val index = v_sub(b, v_iota(b, dtype, SHAPE(length), 0), v_size(b, before, dtype));
  Val last = v_plus(b, v_size(b, size, dtype), -1);
  if (!reflects) return v_clamp(b, index, v_like(b, index, 0), last);
  return v_sub(b, last, v_abs(b, v_sub(b, last, v_abs(b, index))));
}

// Fills in the sources of each padded dimension, innermost first, and returns the padded shape.
static Shape read_borders(Builder *b, Args *args, int index, Shape shape, bool reflects, Val *sources) {
  int rank = op_spatial_rank(args);
  Shape amounts = arg_sizes(args, index), padded = shape;
  if (amounts.rank != 2 * rank) builder_fail(b, ERR_RUNTIME, "padding size is expected to be %d", 2 * rank);
  if (!check_planes(b, shape, rank) || builder_failed(b)) return shape;
  bool is_empty = true;
  for (int i = 0, dim = shape.rank - 1; i < rank; i++, dim--) {
    sources[i] = border_sources(b, shape.dims[dim], amounts.dims[2 * i], amounts.dims[2 * i + 1], reflects);
    padded.dims[dim] = val_size(b, sources[i], 0);
    is_empty &= size_is(b, padded.dims[dim], 0);
  }
  if (is_empty) builder_fail(b, ERR_RUNTIME, "input %s is too small: padding leaves nothing", shape_text(b, shape));
  return padded;
}

// reflection_pad2d(Tensor self, SymInt[4] padding) -> Tensor, and likewise the others
static Val pad_from_inside(Builder *b, Args *args, bool reflects) {
  Val x = arg_tensor(args, 0), sources[MAX_SPATIAL];
  read_borders(b, args, 1, val_shape(x), reflects, sources);
  if (builder_failed(b)) return val_poison();
  for (int i = 0; i < op_spatial_rank(args); i++) x = v_take(b, x, val_rank(x) - 1 - i, sources[i]);
  return result_in_format_of(args, x, 0);
}

// reflection_pad2d_backward(Tensor grad_output, Tensor self, SymInt[4] padding) -> Tensor, and likewise the others
static Val pad_from_inside_backward(Builder *b, Args *args, bool reflects) {
  Val grad = v_widen(b, arg_tensor(args, 0)), sources[MAX_SPATIAL];
  Shape shape = arg_shape(args, 1);
  if (!check_gradient_shape(b, grad, read_borders(b, args, 2, shape, reflects, sources))) return val_poison();
  for (int i = 0, dim = shape.rank - 1; i < op_spatial_rank(args); i++, dim--)
    grad = spread_along(b, grad, dim, sources[i], shape.dims[dim]);
  return result_in_format_of(args, v_cast(b, grad, arg_dtype(args, 1)), 1);
}

static Val lower_reflection_pad(Builder *b, Args *args) { return pad_from_inside(b, args, true); }
static Val lower_replication_pad(Builder *b, Args *args) { return pad_from_inside(b, args, false); }
static Val lower_reflection_pad_backward(Builder *b, Args *args) { return pad_from_inside_backward(b, args, true); }
static Val lower_replication_pad_backward(Builder *b, Args *args) { return pad_from_inside_backward(b, args, false); }

const OpDef padding_ops[] = {
    {"constant_pad_nd", lower_constant_pad},
    {"reflection_pad1d", lower_reflection_pad, NUMBERS},
    {"reflection_pad2d", lower_reflection_pad, NUMBERS},
    {"reflection_pad3d", lower_reflection_pad, NUMBERS},
    {"replication_pad1d", lower_replication_pad, NUMBERS},
    {"replication_pad2d", lower_replication_pad, NUMBERS},
    {"replication_pad3d", lower_replication_pad, NUMBERS},
    {"reflection_pad1d_backward", lower_reflection_pad_backward, INEXACT},
    {"reflection_pad2d_backward", lower_reflection_pad_backward, INEXACT},
    {"reflection_pad3d_backward", lower_reflection_pad_backward, INEXACT},
    {"replication_pad1d_backward", lower_replication_pad_backward, INEXACT},
    {"replication_pad2d_backward", lower_replication_pad_backward, INEXACT},
    {"replication_pad3d_backward", lower_replication_pad_backward, INEXACT},
    {0},
};
