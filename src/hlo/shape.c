// shape.c: lists of sizes.
#include "base/text.h"
#include "hlo/builder.h"

Size shape_count(Builder *b, Shape shape, DimSet dims) {
  Size count = size_const(b, 1);
  for (int d = 0; d < shape.rank; d++)
    if (dims_have(dims, d)) count = size_mul(b, count, shape.dims[d]);
  return count;
}

Size shape_numel(Builder *b, Shape shape) { return shape_count(b, shape, dims_below(shape.rank)); }

bool shape_eq(Builder *b, Shape x, Shape y) {
  if (x.rank != y.rank) return false;
  for (int d = 0; d < x.rank; d++)
    if (!size_eq(b, x.dims[d], y.dims[d])) return false;
  return true;
}

Shape shape_of_ints(Builder *b, int rank, const int64_t *dims) {
  Shape shape = {0};
  for (int d = 0; d < rank; d++) shape = shape_append(b, shape, size_const(b, dims[d]));
  return shape;
}

Shape shape_with(Shape shape, int dim, Size size) {
  if (dim >= 0 && dim < shape.rank) shape.dims[dim] = size;
  return shape;
}

Shape shape_insert(Builder *b, Shape shape, int dim, Size size) {
  if (shape.rank == MAX_RANK)
    builder_fail(b, ERR_RUNTIME, "tensors on the tpu device have at most %d dimensions; merge some first", MAX_RANK);
  if (shape.rank == MAX_RANK || dim < 0 || dim > shape.rank) return shape;
  for (int d = shape.rank++; d > dim; d--) shape.dims[d] = shape.dims[d - 1];
  shape.dims[dim] = size;
  return shape;
}

Shape shape_append(Builder *b, Shape shape, Size size) { return shape_insert(b, shape, shape.rank, size); }

Shape shape_concat(Builder *b, Shape x, Shape y) {
  for (int d = 0; d < y.rank; d++) x = shape_append(b, x, y.dims[d]);
  return x;
}

Shape shape_without(Shape shape, DimSet dims) {
  Shape rest = {0};
  for (int d = 0; d < shape.rank; d++)
    if (!dims_have(dims, d)) rest.dims[rest.rank++] = shape.dims[d];
  return rest;
}

const char *shape_text(Builder *b, Shape shape) {
  int64_t sizes[MAX_RANK];
  for (int d = 0; d < shape.rank; d++) sizes[d] = size_example(shape.dims[d]);
  return builder_format(b, "[%s]", builder_join(b, shape.rank, sizes));
}
