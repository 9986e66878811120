// reshape.c: reshapes, transposes and broadcasts.
#include "base/memory.h"
#include "hlo/internal.h"
#include "hlo/primitive.h"
#include "hlo/v.h"

// The factors of a shape, outermost first, from which a reshape assembles its dimensions.
typedef struct {
  int count, next;
  Size items[MAX_FACTORS];
} Factors;

static void list_factors(Builder *b, Val x, Factors *all) {
  all->count = all->next = 0;
  for (int d = 0; d < val_rank(x); d++) {
    Size factors[MAX_FACTORS];
    for (int i = 0, count = size_factors(b, val_size(b, x, d), factors); i < count; i++)
      if (size_example(factors[i]) != 1) all->items[all->count++] = factors[i];
  }
}

// The next factors whose product is wanted. NULL if that would cut through a padded one.
static Size take_factors(Builder *b, Factors *all, int64_t wanted) {
  Size taken = size_const(b, 1);
  while (wanted > 1) {
    if (all->next == all->count) return NULL;
    Size *factor = &all->items[all->next];
    int64_t size = size_example(*factor);
    if (wanted % size == 0) {
      taken = size_merge(b, taken, *factor);
      wanted /= size;
      all->next++;
    } else if (size_is_const(*factor) && size % wanted == 0) {
      *factor = size_const(b, size / wanted);
      return size_merge(b, taken, size_const(b, wanted));
    } else if (size_is_const(*factor) && all->next + 1 < all->count && size_is_const(factor[1])) {
      factor[1] = size_mul(b, factor[0], factor[1]);
      all->next++;
    } else {
      return NULL;
    }
  }
  return taken;
}

// Counted without guards: whichever way the reshape goes, its own guards imply the equality.
static int64_t example_numel(Shape shape) {
  uint64_t numel = 1;
  for (int d = 0; d < shape.rank; d++) numel *= (uint64_t)size_example(shape.dims[d]);
  return (int64_t)numel;
}

// The last resort, where padding lies across the new dimensions.
static Val reshape_by_moving(Builder *b, Val x, Shape shape) {
  bool varies = false;
  for (int d = 0; d < shape.rank; d++) varies |= !size_is_const(size_as_dim(b, shape.dims[d]));
  size_eq(b, shape_numel(b, val_shape(x)), shape_numel(b, shape));
  if (!varies) return hlo_reshape(b, v_unpad(b, x, dims_below(val_rank(x))), shape);
  Val flat = v_flatten(b, x);
  return v_take(b, flat, 0, v_flat_iota(b, index_dtype(b, val_size(b, flat, 0)), shape));
}

Val v_reshape(Builder *b, Val x, Shape shape) {
  int64_t numel = example_numel(val_shape(x));
  bool valid = numel == example_numel(shape);
  for (int d = 0; d < shape.rank; d++) valid = valid && size_example(shape.dims[d]) >= 0;
  REQUIRE(b, valid, "shape '%s' is invalid for input of size %lld", shape_text(b, shape), (long long)numel);
  if (numel == 0) {
    size_is(b, shape_numel(b, val_shape(x)), 0);
    size_is(b, shape_numel(b, shape), 0);
    return v_full(b, val_dtype(x), shape, 0);
  }

  Factors factors;
  list_factors(b, x, &factors);
  Shape result = shape;
  for (int d = 0; d < shape.rank; d++) {
    result.dims[d] = take_factors(b, &factors, size_example(shape.dims[d]));
    if (!result.dims[d]) return reshape_by_moving(b, x, shape);
  }
  // The factors were chosen for the example. This guards the choice.
  shape_eq(b, result, shape);
  return hlo_reshape(b, x, result);
}

Val v_merge(Builder *b, Val x, int first, int last) {
  Size merged = size_const(b, 1);
  for (int d = first; d <= last; d++) merged = size_merge(b, merged, val_size(b, x, d));
  Shape rest = shape_without(val_shape(x), dims_below(last + 1) & ~dims_below(first));
  return hlo_reshape(b, x, shape_insert(b, rest, first, merged));
}

Val v_flatten(Builder *b, Val x) { return v_merge(b, x, 0, val_rank(x) - 1); }

Val v_split(Builder *b, Val x, int dim, Shape parts) {
  Shape shape = shape_without(val_shape(x), DIM_BIT(dim));
  for (int i = 0; i < parts.rank; i++) shape = shape_insert(b, shape, dim + i, parts.dims[i]);
  return v_reshape(b, x, shape);
}

Val v_unsqueeze(Builder *b, Val x, int dim) { return v_unsqueeze_dims(b, x, DIM_BIT(dim)); }

Val v_unsqueeze_dims(Builder *b, Val x, DimSet dims) {
  Shape shape = val_shape(x);
  for (int d = 0; d <= MAX_RANK; d++)
    if (dims_have(dims, d)) shape = shape_insert(b, shape, d, size_const(b, 1));
  return hlo_reshape(b, x, shape);
}

Val v_squeeze(Builder *b, Val x, DimSet dims) {
  for (int d = 0; d < val_rank(x); d++)
    REQUIRE_OR(ERR_INTERNAL, b, !dims_have(dims, d) || val_extent(b, x, d) == 1, "squeezing a dimension that is not 1");
  return hlo_reshape(b, x, shape_without(val_shape(x), dims));
}

Val v_permute(Builder *b, Val x, const int64_t *order) {
  Shape shape = val_shape(x);
  DimSet moved = 0;
  for (int d = 0; d < shape.rank; d++) {
    shape.dims[d] = val_size(b, x, (int)order[d]);
    if (order[d] != d) moved |= DIM_BIT(d);
  }
  if (!moved) return x;
  const char *attributes = builder_format(b, "permutation = %s", builder_array(b, shape.rank, order));
  struct ValInfo permuted = *builder_emit(b, "stablehlo.transpose", val_dtype(x), shape, VALS(x), attributes);
  permuted.moved = moved;
  if (permuted.instr) permuted.instr->permutation = arena_copy(&b->arena, order, (size_t)shape.rank * sizeof *order);
  return arena_copy(&b->arena, &permuted, sizeof permuted);
}

Val v_transpose(Builder *b, Val x, int dim, int other) {
  int64_t order[MAX_RANK];
  for (int d = 0; d < MAX_RANK; d++) order[d] = d;
  if (dim >= 0 && other >= 0 && MAX(dim, other) < val_rank(x)) {
    order[dim] = other;
    order[other] = dim;
  }
  return v_permute(b, x, order);
}

Val v_move_dim(Builder *b, Val x, int from, int to) {
  if (MIN(from, to) < 0 || MAX(from, to) >= val_rank(x)) return x;
  int64_t order[MAX_RANK];
  for (int d = 0, source = 0; d < MAX_RANK; d++) {
    if (source == from) source++;
    order[d] = d == to ? from : source++;
  }
  return v_permute(b, x, order);
}

Shape shape_broadcast(Builder *b, Shape x, Shape y) {
  Shape result = x.rank >= y.rank ? x : y;
  for (int back = 1; back <= MIN(x.rank, y.rank); back++) {
    Size p = x.dims[x.rank - back], q = y.dims[y.rank - back];
    int d = result.rank - back;
    if (size_is(b, q, 1))
      result.dims[d] = p;
    else if (size_is(b, p, 1))
      result.dims[d] = q;
    else if (size_eq(b, p, q))
      result.dims[d] = size_common(p, q);
    else
      builder_fail(b, ERR_RUNTIME,
                   "The size of tensor a (%lld) must match the size of tensor b (%lld) at non-singleton dimension %d",
                   (long long)size_example(p), (long long)size_example(q), d);
  }
  return result;
}

Val v_expand(Builder *b, Val x, Shape shape) {
  int rank = val_rank(x), added = shape.rank - rank;
  REQUIRE(b, added >= 0, "shape %s cannot be broadcast to %s, which has fewer dimensions", shape_text(b, val_shape(x)),
          shape_text(b, shape));
  int64_t places[MAX_RANK];
  DimSet stretched = 0;
  for (int d = 0; d < rank; d++) {
    Size have = val_size(b, x, d), want = shape.dims[added + d];
    places[d] = added + d;
    if (size_is(b, have, 1)) {
      if (!size_is(b, want, 1)) stretched |= DIM_BIT(added + d);
      continue;
    }
    REQUIRE(b, size_eq(b, have, want),
            "The expanded size of the tensor (%lld) must match the existing size (%lld) at non-singleton dimension %d",
            (long long)size_example(want), (long long)size_example(have), added + d);
    x = v_conform_dim(b, x, d, want);
  }
  if (!added && !stretched) return x;
  struct ValInfo expanded = *hlo_broadcast(b, x, places, shape);
  expanded.repeated = stretched;
  return arena_copy(&b->arena, &expanded, sizeof expanded);
}

Val v_expand_loosely(Builder *b, Val x, Shape shape) {
  for (int back = 1; back <= MIN(val_rank(x), shape.rank); back++) {
    Size have = val_size(b, x, val_rank(x) - back), *want = &shape.dims[shape.rank - back];
    if (!size_is(b, have, 1) && size_eq(b, have, *want)) *want = have;
  }
  return v_expand(b, x, shape);
}

// Cuts x, in row-major order, into blocks of so many elements, and returns the length of the runs of equal ones. It is
// 0 if all are equal. The search goes back through at most `depth` instructions.
static int64_t equal_blocks(Builder *b, Val x, int64_t block, int depth) {
  if (x->unfenced) x = x->unfenced;
  if (!x->rank) return 0;
  if (!depth || !x->instr || !x->instr->operands.count) return 1;
  const Val *operands = x->instr->operands.items;
  if (instr_is(x->instr, "stablehlo.reshape") || instr_is(x->instr, "stablehlo.convert"))
    return equal_blocks(b, operands[0], block, depth - 1);
  if (instr_is(x->instr, "stablehlo.multiply"))
    return common_divisor(equal_blocks(b, operands[0], block, depth - 1),
                          equal_blocks(b, operands[1], block, depth - 1));
  if (instr_is(x->instr, "stablehlo.broadcast_in_dim") && !operands[0]->rank) return 0;

  int outer = x->rank;
  int64_t within = 1, run = 1;
  while (outer > 0 && within < block) within *= val_extent(b, x, --outer);
  if (within != block) return 1;
  if (x->moved) return x->moved & dims_below(outer) ? 1 : equal_blocks(b, operands[0], block, depth - 1);
  while (outer > 0 && val_repeats(x, outer - 1)) run *= val_extent(b, x, --outer);
  return run;
}

int64_t v_equal_matrices(Builder *b, Val x) {
  enum { MOST_STEPS = 16 };
  int64_t batch = val_extent(b, x, 0), block = val_extent(b, x, 1) * val_extent(b, x, 2);
  if (!size_is_const(val_size(b, x, 0)) || !batch || !block) return 1;
  return common_divisor(batch, equal_blocks(b, x, block, MOST_STEPS));
}

Val v_along(Builder *b, Val x, int dim, int rank) { return v_unsqueeze_dims(b, x, dims_below(rank) & ~DIM_BIT(dim)); }
