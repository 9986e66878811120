#include "hlo/primitive.h"

#include "hlo/internal.h"
#include "hlo/v.h"

// An attribute that has value at dim and rest elsewhere.
static const char *one_hot(Builder *b, int rank, int dim, int64_t value, int64_t rest) {
  int64_t values[MAX_RANK];
  for (int d = 0; d < rank; d++) values[d] = d == dim ? value : rest;
  return builder_array(b, rank, values);
}

static const char *extents_with(Builder *b, Val x, int dim, int64_t value) {
  int64_t values[MAX_RANK];
  for (int d = 0; d < val_rank(x); d++) values[d] = d == dim ? value : val_extent(b, x, d);
  return builder_array(b, val_rank(x), values);
}

static int64_t span_of(int64_t count, int64_t step) { return count ? (count - 1) * step + 1 : 0; }

Val hlo_slice(Builder *b, Val x, int dim, int64_t start, int64_t step, Size length) {
  int rank = val_rank(x);
  int64_t limit = start + span_of(size_extent(b, length), step);
  REQUIRE_OR(ERR_INTERNAL, b, start >= 0 && limit <= val_extent(b, x, dim), "a slice overruns its operand");
  const char *attributes =
      builder_format(b, "start_indices = %s, limit_indices = %s, strides = %s", one_hot(b, rank, dim, start, 0),
                     extents_with(b, x, dim, limit), one_hot(b, rank, dim, step, 1));
  return builder_emit(b, "stablehlo.slice", val_dtype(x), shape_with(val_shape(x), dim, length), VALS(x), attributes);
}

Val hlo_pad(Builder *b, Val x, int dim, int64_t before, int64_t step, Size length, Val fill) {
  int rank = val_rank(x);
  int64_t after = size_extent(b, length) - before - span_of(val_extent(b, x, dim), step);
  const char *attributes = builder_format(b, "edge_padding_low = %s, edge_padding_high = %s, interior_padding = %s",
                                          one_hot(b, rank, dim, before, 0), one_hot(b, rank, dim, after, 0),
                                          one_hot(b, rank, dim, step - 1, 0));
  return builder_emit(b, "stablehlo.pad", val_dtype(x), shape_with(val_shape(x), dim, length),
                      VALS(x, v_cast(b, fill, val_dtype(x))), attributes);
}

// The leading operands, followed by one start for each dimension of the first.
static Vals with_starts(Builder *b, Vals leading, int dim, Val start) {
  int rank = val_rank(leading.items[0]);
  Val *operands = SCRATCH(b, Val, leading.count + rank);
  for (int i = 0; i < leading.count; i++) operands[i] = leading.items[i];
  for (int d = 0; d < rank; d++) operands[leading.count + d] = d == dim ? start : v_like(b, start, 0);
  return (Vals){leading.count + rank, operands};
}

Val hlo_dynamic_slice(Builder *b, Val x, int dim, Val start, Size length) {
  const char *sizes = builder_format(b, "slice_sizes = %s", extents_with(b, x, dim, size_extent(b, length)));
  return builder_emit(b, "stablehlo.dynamic_slice", val_dtype(x), shape_with(val_shape(x), dim, length),
                      with_starts(b, VALS(x), dim, start), sizes);
}

Val hlo_dynamic_update_slice(Builder *b, Val x, int dim, Val start, Val update) {
  return builder_emit(b, "stablehlo.dynamic_update_slice", val_dtype(x), val_shape(x),
                      with_starts(b, VALS(x, update), dim, start), NULL);
}

Val hlo_broadcast(Builder *b, Val x, const int64_t *places, Shape shape) {
  const char *attributes = builder_format(b, "broadcast_dimensions = %s", builder_array(b, val_rank(x), places));
  Val result = builder_emit(b, "stablehlo.broadcast_in_dim", val_dtype(x), shape, VALS(x), attributes);
  int64_t *kept = SCRATCH(b, int64_t, val_rank(x) + 1);
  for (int d = 0; d < val_rank(x); d++) kept[d] = places[d];
  if (result->instr) result->instr->places = kept;
  return result;
}

Val hlo_reshape(Builder *b, Val x, Shape shape) {
  Val source = val_source(x, "stablehlo.reshape");
  if (source) x = source;
  bool same = val_rank(x) == shape.rank;
  for (int d = 0; same && d < shape.rank; d++) same = val_extent(b, x, d) == size_extent(b, shape.dims[d]);
  return same ? val_relabel(b, x, shape) : builder_emit(b, "stablehlo.reshape", val_dtype(x), shape, VALS(x), NULL);
}

Val hlo_iota(Builder *b, DType dtype, Size size) {
  return builder_emit(b, "stablehlo.iota", dtype, SHAPE(size), NO_VALS, "iota_dimension = 0 : i64");
}
