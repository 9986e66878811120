// slice.c: reading, writing and joining ranges of one dimension.
#include "base/memory.h"
#include "hlo/internal.h"
#include "hlo/primitive.h"
#include "hlo/v.h"

// Extends the dimension with garbage, so that a padded window that overruns the data still fits.
static Val with_room(Builder *b, Val x, int dim, int64_t extent) {
  return extent > val_extent(b, x, dim) ? v_resize(b, x, dim, size_const(b, extent)) : x;
}

static Val start_of(Builder *b, Val x, int dim, Size start) {
  return v_size(b, start, index_dtype(b, val_size(b, x, dim)));
}

// Before a loop XLA would carry out the whole transpose, however little of it the loop goes on to read.
static bool is_transposed_outside(Builder *b, Val x, int dim) {
  if (!x->moved || dims_have(x->moved, dim) || !instr_is(x->instr, "stablehlo.transpose")) return false;
  Val source = x->instr->operands.items[0];
  return x->instr->owner != b->region && size_is_const(shape_numel(b, val_shape(x))) &&
         size_is_const(shape_numel(b, val_shape(source)));
}

Val v_slice_at(Builder *b, Val x, int dim, Val start, Size length) {
  if (is_transposed_outside(b, x, dim))
    return v_permute(b, v_slice_at(b, x->instr->operands.items[0], dim, start, length), x->instr->permutation);
  length = size_as_dim(b, length);
  if (!size_is_compact(length))
    return v_take(b, x, dim, v_add(b, v_iota(b, val_dtype(start), SHAPE(length), 0), start));
  x = v_compact(b, x, dim);
  if (!size_is_const(length)) x = with_room(b, x, dim, val_extent(b, x, dim) + size_extent(b, length));
  return hlo_dynamic_slice(b, x, dim, start, length);
}

Val v_slice(Builder *b, Val x, int dim, Size start, Size length) { return v_slice_every(b, x, dim, start, length, 1); }

Val v_slice_every(Builder *b, Val x, int dim, Size start, Size length, int64_t step) {
  start = size_settle(b, start);
  length = size_as_dim(b, length);
  if (size_is(b, length, 0)) return v_full(b, val_dtype(x), shape_with(val_shape(x), dim, length), 0);
  if (step == 1 && length == val_size(b, x, dim) && size_is(b, start, 0)) return x;
  if (step == 1 && !size_is_const(start)) return v_slice_at(b, x, dim, start_of(b, x, dim, start), length);
  if (!size_is_const(start) || !size_is_compact(length)) {
    Val first = start_of(b, x, dim, start);
    Val steps = v_mul(b, v_iota(b, val_dtype(first), SHAPE(length), 0), v_int(b, val_dtype(first), step));
    return v_take(b, x, dim, v_add(b, steps, first));
  }
  int64_t first = size_example(start);
  x = with_room(b, v_compact(b, x, dim), dim, first + (size_extent(b, length) - 1) * step + 1);
  return hlo_slice(b, x, dim, first, step, length);
}

Val v_narrow(Builder *b, Val x, int dim, int64_t start, int64_t length) {
  return v_slice(b, x, dim, size_const(b, start), size_const(b, length));
}

Val v_pick(Builder *b, Val x, int dim, int64_t index) {
  return v_squeeze(b, v_narrow(b, x, dim, index, 1), DIM_BIT(dim));
}

// Writes the elements of update for which chosen, a vector along dim, is true; all of them if it is NULL.
static Val update_where(Builder *b, Val x, int dim, Val start, Val update, Val chosen) {
  Size size = val_size(b, x, dim), length = val_size(b, update, dim);
  update = v_conform(b, v_cast(b, update, val_dtype(x)), shape_with(val_shape(x), dim, length));
  Val room = v_compact(b, x, dim);
  Size compact = val_size(b, room, dim);
  if (!size_is_const(length)) {
    Val valid = v_valid(b, SHAPE(length), DIM_BIT(0));
    chosen = chosen ? v_and(b, chosen, valid) : valid;
    room = with_room(b, room, dim, size_extent(b, compact) + size_extent(b, length));
  }
  if (chosen)
    update = v_select(b, v_along(b, chosen, dim, val_rank(x)), update, hlo_dynamic_slice(b, room, dim, start, length));
  Val written = v_resize(b, hlo_dynamic_update_slice(b, room, dim, start, update), dim, compact);
  return v_conform_dim(b, written, dim, size);
}

Val v_update_at(Builder *b, Val x, int dim, Val start, Val update) {
  if (size_is(b, val_size(b, update, dim), 0)) return x;
  return update_where(b, x, dim, start, v_compact(b, update, dim), NULL);
}

Val v_update_slice(Builder *b, Val x, int dim, Size start, Val update) {
  return v_update_at(b, x, dim, start_of(b, x, dim, start), update);
}

Val v_update_every(Builder *b, Val x, int dim, Size start, Val update, int64_t step) {
  if (step == 1 || size_le(b, val_size(b, update, dim), size_const(b, 1)))
    return v_update_slice(b, x, dim, start, update);
  Val spread = v_dilate(b, update, dim, step, v_like(b, update, 0));
  Val first = start_of(b, x, dim, start);
  Val index = v_iota(b, val_dtype(first), SHAPE(val_size(b, spread, dim)), 0);
  Val chosen = v_eq(b, v_rem(b, index, v_int(b, val_dtype(index), step)), v_like(b, index, 0));
  return update_where(b, x, dim, first, spread, chosen);
}

Val v_dilate(Builder *b, Val x, int dim, int64_t step, Val fill) {
  if (step == 1 || size_is(b, val_size(b, x, dim), 0)) return x;
  x = v_compact(b, x, dim);
  Size span = size_const(b, (val_extent(b, x, dim) - 1) * step + 1);
  return v_resize(b, hlo_pad(b, x, dim, 0, step, span, fill), dim, size_affine(b, val_size(b, x, dim), step, 1 - step));
}

Val v_pad(Builder *b, Val x, int dim, Size before, Size after, Val fill) {
  Size zero = size_const(b, 0);
  if (size_is_negative(b, before) || size_is_negative(b, after)) {
    Size length = size_add(b, size_add(b, val_size(b, x, dim), before), after);
    Val padded = v_pad(b, x, dim, size_max(b, before, zero), size_max(b, after, zero), fill);
    return v_slice(b, padded, dim, size_max(b, size_sub(b, zero, before), zero), length);
  }
  before = size_settle(b, before);
  after = size_settle(b, after);
  if (before == zero && after == zero) return x;

  x = v_mask(b, v_compact(b, x, dim), DIM_BIT(dim), fill);
  Size length = size_as_dim(b, size_add(b, size_add(b, val_size(b, x, dim), before), after));
  if (size_is_const(before) && size_is_compact(length))
    return hlo_pad(b, x, dim, size_example(before), 1, length, fill);
  Val filled = v_expand(b, v_cast(b, fill, val_dtype(x)), shape_with(val_shape(x), dim, length));
  return v_update_slice(b, filled, dim, before, x);
}

static Val concat_static(Builder *b, Vals parts, int dim, Shape shape) {
  if (parts.count == 1) return parts.items[0];
  return builder_emit(b, "stablehlo.concatenate", val_dtype(parts.items[0]), shape, parts,
                      builder_format(b, "dimension = %d : i64", dim));
}

// Each part is written after the true end of the one before, over that one's padding.
static Val concat_padded(Builder *b, Vals parts, int dim, Shape shape) {
  int64_t overrun = 0;
  for (int i = 1; i < parts.count; i++)
    if (!size_is_const(val_size(b, parts.items[i], dim))) overrun = MAX(overrun, val_extent(b, parts.items[i], dim));
  Val joined = v_resize(b, parts.items[0], dim, size_const(b, size_extent(b, shape.dims[dim]) + overrun));
  Size start = val_size(b, parts.items[0], dim);
  for (int i = 1; i < parts.count; i++) {
    joined = hlo_dynamic_update_slice(b, joined, dim, start_of(b, joined, dim, start), parts.items[i]);
    start = size_add(b, start, val_size(b, parts.items[i], dim));
  }
  return v_resize(b, joined, dim, shape.dims[dim]);
}

Val v_concat(Builder *b, Vals parts, int dim) {
  if (builder_failed(b)) return val_poison();
  Shape shape = val_shape(parts.items[0]);
  for (int i = 1; i < parts.count; i++)
    for (int d = 0; d < shape.rank; d++) shape.dims[d] = size_common(shape.dims[d], val_size(b, parts.items[i], d));

  Val *kept = SCRATCH(b, Val, parts.count);
  int count = 0;
  Size total = size_const(b, 0);
  for (int i = 0; i < parts.count; i++) {
    if (size_is(b, val_size(b, parts.items[i], dim), 0)) continue;
    Val part = v_compact(b, parts.items[i], dim);
    kept[count++] = v_conform(b, part, shape_with(shape, dim, val_size(b, part, dim)));
    total = size_add(b, total, val_size(b, part, dim));
  }
  shape = shape_with(shape, dim, total);
  if (count == 0) return v_full(b, val_dtype(parts.items[0]), shape, 0);
  if (count == 1 || size_is_const(total)) return concat_static(b, (Vals){count, kept}, dim, shape);
  return concat_padded(b, (Vals){count, kept}, dim, shape);
}

Val v_stack(Builder *b, Vals parts, int dim) {
  Val *raised = SCRATCH(b, Val, parts.count);
  for (int i = 0; i < parts.count; i++) raised[i] = v_unsqueeze(b, parts.items[i], dim);
  return v_concat(b, (Vals){parts.count, raised}, dim);
}

Val v_reverse(Builder *b, Val x, int dim) {
  if (dim >= val_rank(x)) return x;
  x = v_compact(b, x, dim);
  Size size = val_size(b, x, dim), extent = size_const(b, size_extent(b, size));
  Shape shape = size_is_const(size) ? val_shape(x) : shape_with(val_shape(x), dim, extent);
  Val reversed = builder_emit(b, "stablehlo.reverse", val_dtype(x), shape, VALS(x),
                              builder_format(b, "dimensions = array<i64: %d>", dim));
  // The padding has come to the front.
  return size_is_const(size) ? reversed : v_slice(b, reversed, dim, size_sub(b, extent, size), size);
}
