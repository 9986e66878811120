// reduction.c: reductions over dimensions.
#include <math.h>

#include "ops/args.h"

// The dims are the argument at the index, and keepdim follows them. An overload with neither reduces everything.
static DimSet reduced_dims(Args *args, int index, int rank) {
  return arg_given(args, index + 1) ? arg_dims(args, index, rank) : dims_below(rank);
}

static Val finish(Builder *b, Args *args, int index, Val reduced, DimSet dims, DType dtype) {
  return v_cast(b, arg_bool(args, index + 1) ? v_unsqueeze_dims(b, reduced, dims) : reduced, dtype);
}

// The dtype argument comes last, after dim and keepdim if the overload has them.
static DType requested_dtype(Args *args) { return arg_dtype(args, arg_given(args, 2) ? 3 : 1); }

// sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
static Val lower_sum(Builder *b, Args *args) {
  DType dtype = requested_dtype(args);
  if (dtype == DTYPE_NONE) dtype = dtype_is_integral(arg_dtype(args, 0)) ? DTYPE_I64 : arg_dtype(args, 0);
  Val x = v_widen(b, arg_as(args, 0, dtype));
  DimSet dims = reduced_dims(args, 1, val_rank(x));
  return finish(b, args, 1, v_sum(b, x, dims), dims, dtype);
}

// mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
static Val lower_mean(Builder *b, Args *args) {
  DType dtype = requested_dtype(args) == DTYPE_NONE ? arg_dtype(args, 0) : requested_dtype(args);
  REQUIRE(b, dtype_in(dtype, INEXACT), "the dtype must be either a floating point or complex dtype. Got: %s",
          dtype_name(dtype));
  Val x = arg_as(args, 0, dtype_compute(dtype));
  DimSet dims = reduced_dims(args, 1, val_rank(x));
  return finish(b, args, 1, v_squeeze(b, v_mean_keepdim(b, x, dims), dims), dims, dtype);
}

static Val truth(Builder *b, Args *args, Combine combine) {
  Val x = arg_as(args, 0, DTYPE_BOOL);
  // Unlike other reductions, these take an empty list to mean no dimension.
  DimSet dims = arg_given(args, 1) && arg_count(args, 1) == 0 ? 0 : reduced_dims(args, 1, val_rank(x));
  return finish(b, args, 1, v_reduce(b, x, dims, combine), dims,
                arg_dtype(args, 0) == DTYPE_U8 ? DTYPE_U8 : DTYPE_BOOL);
}

// all.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
static Val lower_all(Builder *b, Args *args) { return truth(b, args, COMBINE_MIN); }

// any.dims(Tensor self, int[]? dim=None, bool keepdim=False) -> Tensor
static Val lower_any(Builder *b, Args *args) { return truth(b, args, COMBINE_MAX); }

static bool has_elements(Builder *b, Args *args, Val x, DimSet dims) {
  if (!size_is(b, shape_count(b, val_shape(x), dims), 0)) return true;
  builder_fail(b, arg_count(args, 1) ? ERR_INDEX : ERR_RUNTIME,
               "Expected the reduced dimensions to have non-zero size");
  return false;
}

static Val bound(Builder *b, Args *args, Combine combine) {
  Val x = arg_tensor(args, 0);
  DimSet dims = reduced_dims(args, 1, val_rank(x));
  has_elements(b, args, x, dims);
  return finish(b, args, 1, v_reduce(b, x, dims, combine), dims, val_dtype(x));
}

// amax(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
static Val lower_amax(Builder *b, Args *args) { return bound(b, args, COMBINE_MAX); }

// amin(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor
static Val lower_amin(Builder *b, Args *args) { return bound(b, args, COMBINE_MIN); }

static Val position_of_bound(Builder *b, Args *args, bool largest) {
  Val x = arg_tensor(args, 0);
  DimSet dims = reduced_dims(args, 1, val_rank(x));
  REQUIRE_OR(ERR_INDEX, b, !size_is(b, shape_count(b, val_shape(x), dims), 0),
             "Expected the reduced dimension to have non-zero size");
  Vals found = arg_given(args, 1) ? v_extreme(b, x, arg_dim(args, 1, val_rank(x)), largest)
                                  : v_extreme(b, v_flatten(b, x), 0, largest);
  return finish(b, args, 1, found.items[1], dims, DTYPE_I64);
}

// argmax(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
static Val lower_argmax(Builder *b, Args *args) { return position_of_bound(b, args, true); }

// argmin(Tensor self, int? dim=None, bool keepdim=False) -> Tensor
static Val lower_argmin(Builder *b, Args *args) { return position_of_bound(b, args, false); }

// The order is argument 1.
static Val norm(Builder *b, Args *args, Val x, DimSet dims) {
  Val size = v_abs(b, v_widen(b, x));
  bool has_identity = !arg_below(args, 1, 0) && !arg_equals(args, 1, INFINITY);
  REQUIRE(b, has_identity || !size_is(b, shape_count(b, val_shape(x), dims), 0),
          "cannot compute the %g norm over an empty dimension, because the operation does not have an identity",
          arg_example(args, 1));
  if (arg_equals(args, 1, 2)) return v_sqrt(b, v_sum(b, v_square(b, size), dims));
  if (arg_equals(args, 1, 1)) return v_sum(b, size, dims);
  if (arg_equals(args, 1, 0)) return v_sum(b, v_cast(b, v_cast(b, size, DTYPE_BOOL), val_dtype(size)), dims);
  if (arg_equals(args, 1, INFINITY)) return v_reduce(b, size, dims, COMBINE_MAX);
  if (arg_equals(args, 1, -INFINITY)) return v_reduce(b, size, dims, COMBINE_MIN);
  Val order = arg_scalar(args, 1, val_dtype(size));
  return v_pow(b, v_sum(b, v_pow(b, size, order), dims), v_reciprocal(b, order));
}

// linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)
static Val lower_vector_norm(Builder *b, Args *args) {
  Val x = arg_as(args, 0, arg_dtype_or(args, 4, arg_dtype(args, 0)));
  DimSet dims = reduced_dims(args, 2, val_rank(x));
  return finish(b, args, 2, norm(b, args, x, dims), dims, dtype_real(val_dtype(x)));
}

// _foreach_norm.Scalar(Tensor[] self, Scalar ord=2, ScalarType? dtype=None) -> Tensor[]
static Val lower_foreach_norm(Builder *b, Args *args) {
  Val x = arg_as(args, 0, arg_dtype_or(args, 2, arg_dtype(args, 0)));
  return v_cast(b, norm(b, args, x, dims_below(val_rank(x))), dtype_real(val_dtype(x)));
}

const OpDef reduction_ops[] = {
    {"sum.default|dim_IntList", lower_sum, .flags = DTYPE_FROM_OUT},
    {"mean.default|dim", lower_mean, .flags = DTYPE_FROM_OUT},
    {"all.default|dim|dims", lower_all, .flags = CASTS_OUT},
    {"any.default|dim|dims", lower_any, .flags = CASTS_OUT},
    {"amax", lower_amax, BOOLS | REALS},
    {"amin", lower_amin, BOOLS | REALS},
    {"max", lower_amax, BOOLS | REALS},
    {"min", lower_amin, BOOLS | REALS},
    {"argmax", lower_argmax, REALS},
    {"argmin", lower_argmin, REALS},
    {"linalg_vector_norm", lower_vector_norm, INEXACT},
    {"_foreach_norm.Scalar", lower_foreach_norm, INEXACT},
    {0},
};
