// factory.c: tensors made from scalars. PyTorch builds zeros, ones, full and their kin from empty and a fill.
#include <math.h>
#include <stdlib.h>

#include "ops/args.h"

// fill_.Scalar(Tensor(a!) self, Scalar value) -> Tensor(a!)
static Val lower_fill(Builder *b, Args *args) {
  Val value = arg_scalar_or(args, 1, arg_dtype(args, 0), 0);
  REQUIRE(b, val_rank(value) == 0, "only supports 0-dimension value tensor but got tensor with %d dimensions.",
          val_rank(value));
  return v_expand(b, value, arg_shape(args, 0));
}

static Val arange_of_sizes(Builder *b, Size start, Size end, int64_t step, DType dtype) {
  REQUIRE(b, step != 0, "step must be nonzero");
  Size distance = step > 0 ? size_sub(b, end, start) : size_sub(b, start, end);
  REQUIRE(b, !size_is_negative(b, distance), "upper bound and lower bound inconsistent with step sign");
  Size length = size_div(b, size_affine(b, distance, 1, llabs(step) - 1), size_const(b, llabs(step)));
  Val index = v_iota(b, DTYPE_I64, SHAPE(length), 0);
  return v_cast(b, v_add(b, v_mul(b, index, v_int(b, DTYPE_I64, step)), v_size(b, start, DTYPE_I64)), dtype);
}

static double pinned_bound(Args *args, int index) {
  return arg_is_number(args, index) ? arg_pinned(args, index).real : (double)arg_int(args, index);
}

static Val arange_of_floats(Builder *b, double start, double end, double step, DType dtype) {
  if (dtype == DTYPE_I64) start = trunc(start), end = trunc(end), step = trunc(step);
  REQUIRE(b, step > 0 || step < 0, "step must be nonzero");
  REQUIRE(b, isfinite(start) && isfinite(end), "unsupported range: %g -> %g", start, end);
  REQUIRE(b, step > 0 ? end >= start : end <= start, "upper bound and lower bound inconsistent with step sign");
  double length = ceil((end - start) / step);
  REQUIRE(b, length < 0x1p62, "invalid size, possible overflow?");
  if (dtype_is_integral(dtype)) start = trunc(start), step = trunc(step);
  Val index = v_iota(b, DTYPE_F64, SHAPE(size_const(b, (int64_t)length)), 0);
  return v_cast(b, v_plus(b, v_times(b, index, step), start), dtype);
}

// The overloads take end; start and end; or those and step. The dtype follows them.
static Val arange(Builder *b, Args *args, int count) {
  bool is_integral = true;
  for (int i = 0; i < count; i++) is_integral &= !arg_is_number(args, i) || arg_dtype(args, i) == DTYPE_BOOL;
  DType dtype = arg_dtype_or(args, count, is_integral ? DTYPE_I64 : args_default_dtype(args));
  if (!check_dtype(b, dtype, REALS)) return val_poison();
  int end = count > 1;
  for (int i = 0; i < count; i++) is_integral &= !arg_is_number(args, i);
  if (is_integral)
    return arange_of_sizes(b, end ? arg_size(args, 0) : size_const(b, 0), arg_size(args, end),
                           count > 2 ? arg_int(args, 2) : 1, dtype);
  return arange_of_floats(b, end ? pinned_bound(args, 0) : 0, pinned_bound(args, end),
                          count > 2 ? pinned_bound(args, 2) : 1, dtype);
}

// arange(Scalar end, *, ScalarType? dtype=None, ...) -> Tensor
static Val lower_arange(Builder *b, Args *args) { return arange(b, args, 1); }

// arange.start(Scalar start, Scalar end, *, ScalarType? dtype=None, ...) -> Tensor
static Val lower_arange_start(Builder *b, Args *args) { return arange(b, args, 2); }

// arange.start_step(Scalar start, Scalar end, Scalar step=1, *, ScalarType? dtype=None, ...) -> Tensor
static Val lower_arange_step(Builder *b, Args *args) { return arange(b, args, 3); }

const OpDef factory_ops[] = {
    {"fill_.Scalar|Tensor", lower_fill, .flags = FILLS},
    {"zero_", lower_fill, .flags = FILLS},
    {"arange", lower_arange, .flags = SCALARS_ARE_SIZES},
    {"arange.start", lower_arange_start, .flags = SCALARS_ARE_SIZES},
    {"arange.start_step", lower_arange_step, .flags = SCALARS_ARE_SIZES},
    {0},
};
