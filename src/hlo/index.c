// index.c: gathers, scatters, and the checks on their indices.
#include "hlo/layout.h"
#include "hlo/v.h"

void v_check(Builder *b, Val holds, ErrorKind kind, const char *message) {
  if (builder_target(b)->checks_indices) builder_add_check(b, v_all(b, holds), kind, message);
}

static Val check_index(Builder *b, Val index, Size size, bool wraps, ErrorKind kind, int substitute) {
  DType narrow = index_dtype(b, size);
  if (val_dtype(index) != DTYPE_I64) index = v_cast(b, index, dtype_size(val_dtype(index)) > 4 ? DTYPE_I64 : narrow);
  Val zero = v_like(b, index, 0), limit = v_size(b, size, val_dtype(index));
  if (wraps) index = v_select(b, v_lt(b, index, zero), v_add(b, index, limit), index);
  Val inside = v_and(b, v_ge(b, index, zero), v_lt(b, index, limit));
  const char *message = "index out of range";
  if (size_is_const(size_settle(b, size)))
    message = builder_format(b, "index out of range for a dimension of size %lld", (long long)size_example(size));
  v_check(b, inside, kind, message);
  return v_cast(b, v_select(b, inside, index, v_like(b, index, substitute)), narrow);
}

Val v_checked_index(Builder *b, Val index, Size size, bool wraps, ErrorKind kind) {
  return check_index(b, index, size, wraps, kind, 0);
}

Val v_checked_destination(Builder *b, Val index, Size size, bool wraps, ErrorKind kind) {
  return check_index(b, index, size, wraps, kind, -1);
}

// What a gather and a scatter share.
typedef struct {
  Shape batch;     // of the broadcast indices
  Shape gathered;  // batch, then the dimensions that are not indexed
  Val positions;   // batch, then one position for each indexed dimension
  const char *indexed_dims, *window_dims;
} Indexing;

static Indexing prepare(Builder *b, Val x, DimSet dims, Vals indices, bool skips) {
  Indexing plan = {0};
  int64_t indexed[MAX_RANK] = {0}, window[MAX_RANK];
  int count = dims_list(dims, indexed);
  DType dtype = DTYPE_I32;
  for (int i = 0; i < indices.count; i++) {
    plan.batch = shape_broadcast(b, plan.batch, val_shape(indices.items[i]));
    dtype = dtype_promote(dtype, index_dtype(b, val_size(b, x, (int)indexed[i])));
  }
  plan.gathered = shape_concat(b, plan.batch, shape_without(val_shape(x), dims));

  Val *positions = SCRATCH(b, Val, indices.count);
  for (int i = 0; i < indices.count; i++) {
    Size size = val_size(b, x, (int)indexed[i]);
    Val index = v_cast(b, indices.items[i], dtype), nowhere = v_int(b, dtype, -1);
    // An index that is too large for the narrower dtype must not wrap around into range.
    if (skips && dtype_size(val_dtype(indices.items[i])) > dtype_size(dtype))
      index = v_select(b, v_eq(b, v_cast(b, index, val_dtype(indices.items[i])), indices.items[i]), index, nowhere);
    Val position = v_position(b, index, size);
    if (skips && !size_is_compact(size)) position = v_select(b, v_lt(b, index, v_like(b, index, 0)), nowhere, position);
    positions[i] = v_expand(b, position, plan.batch);
    if (skips) positions[i] = v_mask(b, positions[i], dims_below(plan.batch.rank), nowhere);
  }
  plan.positions = v_stack(b, (Vals){indices.count, positions}, plan.batch.rank);
  plan.indexed_dims = builder_join(b, count, indexed);
  int window_count = dims_list(dims_below(plan.gathered.rank) & ~dims_below(plan.batch.rank), window);
  plan.window_dims = builder_join(b, window_count, window);
  return plan;
}

static bool is_empty(Builder *b, Shape shape) { return size_is(b, shape_numel(b, shape), 0); }

Val v_gather(Builder *b, Val x, DimSet dims, Vals indices) {
  Indexing plan = prepare(b, x, dims, indices, false);
  if (is_empty(b, val_shape(x)) || is_empty(b, plan.gathered)) return v_full(b, val_dtype(x), plan.gathered, 0);
  // XLA would read a filled tensor as it does any other.
  Val fill = val_source(x, "stablehlo.broadcast_in_dim");
  if (fill && val_rank(fill) == 0) return v_expand(b, fill, plan.gathered);
  val_want_order(b, x, NULL, READER_LOOKUP);
  int64_t sizes[MAX_RANK];
  for (int d = 0; d < val_rank(x); d++) sizes[d] = dims_have(dims, d) ? 1 : val_extent(b, x, d);
  const char *attributes = builder_format(
      b,
      "dimension_numbers = #stablehlo.gather<offset_dims = [%s], collapsed_slice_dims = [%s], start_index_map = [%s], "
      "index_vector_dim = %d>, slice_sizes = %s",
      plan.window_dims, plan.indexed_dims, plan.indexed_dims, plan.batch.rank, builder_array(b, val_rank(x), sizes));
  return builder_emit(b, "stablehlo.gather", val_dtype(x), plan.gathered, VALS(x, plan.positions), attributes);
}

Val v_scatter(Builder *b, Val x, DimSet dims, Vals indices, Val updates, Combine combine) {
  Indexing plan = prepare(b, x, dims, indices, true);
  updates = v_expand(b, v_cast(b, updates, val_dtype(x)), plan.gathered);
  if (is_empty(b, val_shape(x)) || is_empty(b, plan.gathered)) return x;
  const char *attributes = builder_format(
      b,
      "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [%s], inserted_window_dims = [%s], "
      "scatter_dims_to_operand_dims = [%s], index_vector_dim = %d>",
      plan.window_dims, plan.indexed_dims, plan.indexed_dims, plan.batch.rank);
  Type type = val_type(x);
  Region *region = region_combining(b, combine, type.dtype);
  Instruction scatter = {"stablehlo.scatter", attributes, VALS(x, plan.positions, updates), {region}, 1, &type};
  return builder_emit_instruction(b, &scatter).items[0];
}

Val v_take(Builder *b, Val x, int dim, Val index) {
  Val taken = v_gather(b, x, DIM_BIT(dim), VALS(index));
  int count = val_rank(index);
  int64_t order[MAX_RANK];
  for (int d = 0; d < MAX_RANK; d++) order[d] = d;
  for (int d = 0; d < dim + count && d < MAX_RANK; d++) order[d] = d < dim ? count + d : d - dim;
  return v_permute(b, taken, order);
}

// The index along dim, and each element's own coordinates along the others.
static Vals coordinates(Builder *b, Val index, int dim) {
  Shape shape = val_shape(index);
  Val *all = SCRATCH(b, Val, shape.rank);
  for (int d = 0; d < shape.rank; d++) all[d] = d == dim ? index : v_iota(b, index_dtype(b, shape.dims[d]), shape, d);
  return (Vals){shape.rank, all};
}

Val v_take_along(Builder *b, Val x, int dim, Val index) {
  if (val_rank(index) == 0) return x;
  return v_gather(b, x, dims_below(val_rank(index)), coordinates(b, index, dim));
}

Val v_put_along(Builder *b, Val x, int dim, Val index, Val updates, Combine combine) {
  if (val_rank(index) > 0)
    return v_scatter(b, x, dims_below(val_rank(index)), coordinates(b, index, dim), updates, combine);
  return v_reshape(b, v_scatter(b, v_flatten(b, x), DIM_BIT(0), VALS(index), updates, combine), val_shape(x));
}
