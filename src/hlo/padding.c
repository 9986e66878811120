// padding.c: telling elements from padding, and moving between the layouts that one true size can have.
#include "hlo/primitive.h"
#include "hlo/v.h"

DType index_dtype(Builder *b, Size size) { return size_extent(b, size) < INT32_MAX / 2 ? DTYPE_I32 : DTYPE_I64; }

// A vector over the extent of a dimension: at each position, the index of its element, or whether it holds one.
static Val describe_positions(Builder *b, Size size, bool validity) {
  Size factors[MAX_FACTORS];
  int count = size_factors(b, size, factors);
  DType dtype = index_dtype(b, size);
  Val result = NULL;
  for (int i = 0; i < count; i++) {
    Val digit = hlo_iota(b, dtype, factors[i]), base = v_size(b, factors[i], dtype);
    Val term = validity ? v_lt(b, digit, base) : digit;
    if (result) {
      Val outer = v_unsqueeze(b, result, 1);
      term = v_flatten(b, validity ? v_and(b, outer, term) : v_add(b, v_mul(b, outer, base), term));
    }
    result = term;
  }
  return val_relabel(b, result, SHAPE(size));
}

Val v_iota(Builder *b, DType dtype, Shape shape, int dim) {
  if (dim >= shape.rank) return v_full(b, dtype, shape, 0);
  Size size = size_as_dim(b, shape.dims[dim]);
  Val indices = size_is_compact(size) ? hlo_iota(b, index_dtype(b, size), size) : describe_positions(b, size, false);
  indices = v_cast(b, indices, dtype);
  return shape.rank == 1 ? indices : hlo_broadcast(b, indices, (int64_t[]){dim}, shape);
}

Val v_flat_iota(Builder *b, DType dtype, Shape shape) {
  Val index = v_iota(b, dtype, shape, 0);
  for (int d = 1; d < shape.rank; d++)
    index = v_add(b, v_mul(b, index, v_size(b, shape.dims[d], dtype)), v_iota(b, dtype, shape, d));
  return index;
}

Val v_position(Builder *b, Val index, Size size) {
  if (size_is_compact(size_as_dim(b, size))) return index;
  Size factors[MAX_FACTORS];
  DType dtype = val_dtype(index);
  Val position = v_like(b, index, 0);
  int64_t stride = 1;
  for (int i = size_factors(b, size, factors) - 1; i > 0; i--) {
    Val base = v_size(b, factors[i], dtype);
    position = v_add(b, position, v_mul(b, v_rem(b, index, base), v_int(b, dtype, stride)));
    index = v_div(b, index, base);
    stride *= size_extent(b, factors[i]);
  }
  return v_add(b, position, v_mul(b, index, v_int(b, dtype, stride)));
}

Val v_valid(Builder *b, Shape shape, DimSet dims) {
  Val valid = NULL;
  for (int d = 0; d < shape.rank; d++) {
    if (!dims_have(dims, d) || size_is_const(size_as_dim(b, shape.dims[d]))) continue;
    Val along = hlo_broadcast(b, describe_positions(b, shape.dims[d], true), (int64_t[]){d}, shape);
    valid = valid ? v_and(b, valid, along) : along;
  }
  return valid;
}

Val v_mask(Builder *b, Val x, DimSet dims, Val fill) {
  Val valid = v_valid(b, val_shape(x), dims);
  return valid ? v_select(b, valid, x, v_cast(b, fill, val_dtype(x))) : x;
}

Val v_resize(Builder *b, Val x, int dim, Size size) {
  int64_t have = val_extent(b, x, dim), want = size_extent(b, size);
  if (have == want) return val_relabel(b, x, shape_with(val_shape(x), dim, size));
  return want < have ? hlo_slice(b, x, dim, 0, 1, size) : hlo_pad(b, x, dim, 0, 1, size, v_like(b, x, 0));
}

// Whether each element lies at the same position under both sizes, which are equal.
static bool same_positions(Builder *b, Size x, Size y) {
  if (size_is_compact(x) && size_is_compact(y)) return true;
  Size xs[MAX_FACTORS], ys[MAX_FACTORS];
  int count = size_factors(b, x, xs);
  if (count != size_factors(b, y, ys)) return false;
  for (int i = 0; i < count; i++)
    if (size_extent(b, xs[i]) != size_extent(b, ys[i]) || !size_eq(b, xs[i], ys[i])) return false;
  return true;
}

Val v_conform_dim(Builder *b, Val x, int dim, Size size) {
  Size have = val_size(b, x, dim);
  size = size_as_dim(b, size);
  if (have == size) return x;
  REQUIRE_OR(ERR_INTERNAL, b, size_eq(b, have, size), "dimension %d of %s was taken to have size %lld", dim,
             shape_text(b, val_shape(x)), (long long)size_example(size));
  if (same_positions(b, have, size)) return v_resize(b, x, dim, size);
  return v_take(b, x, dim, v_iota(b, index_dtype(b, have), SHAPE(size), 0));
}

Val v_conform(Builder *b, Val x, Shape shape) {
  REQUIRE_OR(ERR_INTERNAL, b, val_rank(x) == shape.rank, "%s was taken to be %s", shape_text(b, val_shape(x)),
             shape_text(b, shape));
  for (int d = 0; d < shape.rank; d++) x = v_conform_dim(b, x, d, shape.dims[d]);
  return x;
}

Val v_compact(Builder *b, Val x, int dim) {
  Size size = val_size(b, x, dim), factors[MAX_FACTORS];
  if (size_is_compact(size)) return x;
  Size product = size_const(b, 1);
  for (int i = 0, count = size_factors(b, size, factors); i < count; i++) product = size_mul(b, product, factors[i]);
  return v_conform_dim(b, x, dim, product);
}

Val v_unpad(Builder *b, Val x, DimSet dims) {
  for (int d = 0; d < val_rank(x); d++) {
    Size size = val_size(b, x, d);
    if (dims_have(dims, d) && !size_is_const(size)) x = v_conform_dim(b, x, d, size_const(b, size_pin(b, size)));
  }
  return x;
}

Val v_in_buckets(Builder *b, Val x) {
  for (int d = 0; d < val_rank(x); d++) {
    Size factors[MAX_FACTORS], bucketed = size_const(b, 1);
    int count = size_factors(b, val_size(b, x, d), factors);
    bool moves = false;
    for (int i = 0; i < count; i++) {
      Size own = size_in_bucket(b, factors[i]);
      moves |= own != factors[i];
      bucketed = size_merge(b, bucketed, own);
    }
    if (moves) x = v_conform_dim(b, x, d, bucketed);
  }
  return x;
}

// A static size pins its partner anyway. Letting it win also sheds padding that was added on a wrong guess.
Size size_common(Size x, Size y) { return size_is_const(y) && !size_is_const(x) ? y : x; }
