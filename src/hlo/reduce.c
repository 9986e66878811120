// reduce.c: reductions, scans and sorts.
#include <string.h>

#include "hlo/v.h"

Val v_identity(Builder *b, Combine combine, DType dtype) {
  if (combine == COMBINE_MAX) return v_lowest(b, dtype);
  if (combine == COMBINE_MIN) return v_highest(b, dtype);
  return v_int(b, dtype, combine == COMBINE_PRODUCT);
}

static void apply_combine(Builder *b, const Val *x, const Val *y, Val *out, const void *context) {
  static Val (*const functions[])(Builder *, Val, Val) = {v_add, v_mul, v_max, v_min};
  Combine combine = *(const Combine *)context;
  *out = combine == COMBINE_ASSIGN ? *y : functions[combine](b, *x, *y);
}

Region *region_combining(Builder *b, Combine combine, DType dtype) {
  Vals pair = region_begin(b, 2, (Type[]){{dtype}, {dtype}});
  Val combined;
  apply_combine(b, &pair.items[0], &pair.items[1], &combined, &combine);
  return region_end(b, VALS(combined));
}

// The operands' dtypes with the given shape, the whole list repeated.
static Type *types_of(Builder *b, Vals operands, Shape shape, int repeats) {
  Type *types = SCRATCH(b, Type, repeats * operands.count);
  for (int i = 0; i < repeats * operands.count; i++)
    types[i] = (Type){val_dtype(operands.items[i % operands.count]), shape};
  return types;
}

Vals v_reduce_with(Builder *b, Vals operands, Vals identities, DimSet dims, Reducer reducer, const void *context) {
  int count = operands.count;
  Shape shape = val_shape(operands.items[0]);
  dims &= dims_below(shape.rank);
  Val *inputs = SCRATCH(b, Val, 2 * count), *combined = SCRATCH(b, Val, count);
  for (int i = 0; i < count; i++) {
    inputs[i] = v_mask(b, v_conform(b, operands.items[i], shape), dims, identities.items[i]);
    inputs[count + i] = identities.items[i];
  }
  if (!dims) return (Vals){count, inputs};

  Vals scalars = region_begin(b, 2 * count, types_of(b, operands, SCALAR_SHAPE, 2));
  reducer(b, scalars.items, scalars.items + count, combined, context);
  Region *region = region_end(b, (Vals){count, combined});

  int64_t list[MAX_RANK];
  const char *attributes = builder_format(b, "dimensions = %s", builder_array(b, dims_list(dims, list), list));
  return builder_emit_instruction(b, &(Instruction){"stablehlo.reduce",
                                                    attributes,
                                                    {2 * count, inputs},
                                                    {region},
                                                    count,
                                                    types_of(b, operands, shape_without(shape, dims), 1)});
}

// Turns the bits of a float into an integer of the same order, and back.
static Val flip_if_negative(Builder *b, Val bits) {
  Val flipped = v_xor(b, bits, v_highest(b, val_dtype(bits)));
  return v_select(b, v_lt(b, bits, v_like(b, bits, 0)), flipped, bits);
}

static void keep_both_ends(Builder *b, const Val *x, const Val *y, Val *out, const void *context) {
  (void)context;
  out[0] = v_min(b, x[0], y[0]);
  out[1] = v_max(b, x[1], y[1]);
}

// A NaN lies at one end of the integers or the other, by its sign, so both are found. XLA also fuses a reduction of two
// operands with what computes them, where for one it would first store them all.
static Val extreme_of_integers(Builder *b, Val x, DimSet dims, Combine combine) {
  Val wide = v_widen(b, x);
  DType floats = val_dtype(wide), integers = floats == DTYPE_F64 ? DTYPE_I64 : DTYPE_I32;
  Val keys = flip_if_negative(b, v_bitcast(b, wide, integers));
  Val top = flip_if_negative(b, v_bitcast(b, v_highest(b, floats), integers));
  Val bottom = flip_if_negative(b, v_bitcast(b, v_lowest(b, floats), integers));
  Vals ends = v_reduce_with(b, VALS(keys, keys), VALS(top, bottom), dims, keep_both_ends, NULL);
  Val least = ends.items[0], most = ends.items[1];
  Val takes_most = combine == COMBINE_MAX ? v_ge(b, least, bottom) : v_gt(b, most, top);
  Val key = v_select(b, takes_most, most, least);
  return v_cast(b, v_bitcast(b, flip_if_negative(b, key), floats), val_dtype(x));
}

Val v_reduce(Builder *b, Val x, DimSet dims, Combine combine) {
  bool is_extreme = (combine == COMBINE_MAX || combine == COMBINE_MIN) && (dims & dims_below(val_rank(x)));
  if (is_extreme && dtype_in(val_dtype(x), FLOATS) && !builder_can(b, CAN_REDUCE_FLOATS))
    return extreme_of_integers(b, x, dims, combine);
  return v_reduce_with(b, VALS(x), VALS(v_identity(b, combine, val_dtype(x))), dims, apply_combine, &combine).items[0];
}

static Val reduce_keepdim(Builder *b, Val x, DimSet dims, Combine combine) {
  return v_unsqueeze_dims(b, v_reduce(b, x, dims, combine), dims & dims_below(val_rank(x)));
}

Val v_sum(Builder *b, Val x, DimSet dims) { return v_reduce(b, x, dims, COMBINE_SUM); }
Val v_sum_keepdim(Builder *b, Val x, DimSet dims) { return reduce_keepdim(b, x, dims, COMBINE_SUM); }
Val v_max_keepdim(Builder *b, Val x, DimSet dims) { return reduce_keepdim(b, x, dims, COMBINE_MAX); }
Val v_all(Builder *b, Val x) { return v_reduce(b, v_cast(b, x, DTYPE_BOOL), dims_below(MAX_RANK), COMBINE_MIN); }
Val v_any(Builder *b, Val x) { return v_reduce(b, v_cast(b, x, DTYPE_BOOL), dims_below(MAX_RANK), COMBINE_MAX); }

Val v_mean_keepdim(Builder *b, Val x, DimSet dims) {
  Val sum = v_sum_keepdim(b, x, dims);
  return v_div(b, sum, v_size(b, shape_count(b, val_shape(x), dims), val_dtype(x)));
}

Val v_sum_to(Builder *b, Val x, Shape shape) {
  int added = val_rank(x) - shape.rank;
  REQUIRE(b, added >= 0, "%s cannot be summed to %s", shape_text(b, val_shape(x)), shape_text(b, shape));
  DimSet ones = 0;
  for (int d = 0; d < shape.rank; d++)
    if (size_is(b, shape.dims[d], 1)) ones |= DIM_BIT(d);
  return v_unsqueeze_dims(b, v_sum(b, x, dims_below(added) | ones << added), ones);
}

Val v_scan(Builder *b, Val x, int dim, Combine combine) {
  int rank = val_rank(x);
  int64_t extent = val_extent(b, x, dim), window[MAX_RANK];
  if (extent <= 1 || size_is(b, shape_numel(b, val_shape(x)), 0)) return x;
  Val identity = v_identity(b, combine, val_dtype(x));
  if (!size_is_compact(val_size(b, x, dim))) x = v_mask(b, x, DIM_BIT(dim), identity);

  // XLA recognizes this window as a scan, and does not spend quadratic time on it.
  const char *padding = "";
  for (int d = 0; d < rank; d++) {
    window[d] = d == dim ? extent : 1;
    padding = builder_format(b, "%s%s[%lld, 0]", padding, d ? ", " : "", (long long)window[d] - 1);
  }
  const char *attributes = builder_format(b, "window_dimensions = %s, padding = dense<[%s]> : tensor<%dx2xi64>",
                                          builder_array(b, rank, window), padding, rank);
  Type type = val_type(x);
  Region *region = region_combining(b, combine, type.dtype);
  Instruction scan = {"stablehlo.reduce_window", attributes, VALS(x, identity), {region}, 1, &type};
  return builder_emit_instruction(b, &scan).items[0];
}

// An integer in the order of the floats, where both zeros are equal and NaN is the largest value. A comparison of the
// floats themselves would take every subnormal for zero.
static Val sort_key(Builder *b, Val x) {
  if (!dtype_is_float(val_dtype(x))) return x;
  bool is_double = val_dtype(x) == DTYPE_F64;
  DType dtype = is_double ? DTYPE_I64 : DTYPE_I32;
  Val bits = v_bitcast(b, v_widen(b, x), dtype), highest = v_highest(b, dtype), magnitude = v_and(b, bits, highest);
  Val is_nan = v_gt(b, magnitude, v_int(b, dtype, is_double ? INT64_C(0x7FF) << 52 : 0xFF << 23));
  return v_select(b, is_nan, highest, v_select(b, v_lt(b, bits, v_like(b, bits, 0)), v_neg(b, magnitude), magnitude));
}

static void keep_extreme(Builder *b, const Val *x, const Val *y, Val *out, const void *context) {
  bool largest = *(const bool *)context;
  Val x_nan = v_is_nan(b, x[0]), y_nan = v_is_nan(b, y[0]);
  Val wins = v_or(b, largest ? v_gt(b, x[0], y[0]) : v_lt(b, x[0], y[0]), v_and(b, x_nan, v_not(b, y_nan)));
  Val ties = v_or(b, v_eq(b, x[0], y[0]), v_and(b, x_nan, y_nan));
  Val first = v_or(b, wins, v_and(b, ties, v_lt(b, x[1], y[1])));
  for (int i = 0; i < 2; i++) out[i] = v_select(b, first, x[i], y[i]);
}

static Vals with_wide_indices(Builder *b, Vals pair) {
  return val_items(b, val_tuple(b, VALS(pair.items[0], v_cast(b, pair.items[1], DTYPE_I64))));
}

Vals v_extreme(Builder *b, Val x, int dim, bool largest) {
  Val index = v_iota(b, index_dtype(b, val_size(b, x, dim)), val_shape(x), dim);
  Val worst = v_identity(b, largest ? COMBINE_MAX : COMBINE_MIN, val_dtype(x));
  Vals identities = VALS(worst, v_highest(b, val_dtype(index)));
  return with_wide_indices(b, v_reduce_with(b, VALS(x, index), identities, DIM_BIT(dim), keep_extreme, &largest));
}

Vals v_sort_with(Builder *b, Vals operands, int dim, Comparator before, const void *context) {
  int count = operands.count;
  Val *inputs = SCRATCH(b, Val, count + 1);
  Shape shape = val_shape(v_compact(b, operands.items[0], dim));
  for (int i = 0; i < count; i++) inputs[i] = v_conform(b, operands.items[i], shape);
  if (dim >= shape.rank) return (Vals){count, inputs};
  // Validity is sorted along as the leading key, which keeps the padding at the end.
  inputs[count] = v_valid(b, shape, DIM_BIT(dim));
  Vals all = {count + (inputs[count] != NULL), inputs};

  Type *types = SCRATCH(b, Type, 2 * all.count);
  for (int i = 0; i < 2 * all.count; i++) types[i].dtype = val_dtype(inputs[i / 2]);
  Vals scalars = region_begin(b, 2 * all.count, types);
  Val *x = SCRATCH(b, Val, all.count), *y = SCRATCH(b, Val, all.count);
  for (int i = 0; i < 2 * all.count; i++) (i % 2 ? y : x)[i / 2] = scalars.items[i];
  Val precedes = before(b, x, y, context);
  if (inputs[count]) precedes = v_and(b, x[count], v_or(b, v_not(b, y[count]), precedes));
  Region *region = region_end(b, VALS(precedes));

  const char *attributes = builder_format(b, "dimension = %d : i64, is_stable = true", dim);
  Instruction sort = {"stablehlo.sort", attributes, all, {region}, all.count, types_of(b, all, shape, 1)};
  return (Vals){count, builder_emit_instruction(b, &sort).items};
}

static Val in_order(Builder *b, const Val *x, const Val *y, const void *context) {
  return (*(const bool *)context ? v_gt : v_lt)(b, sort_key(b, x[0]), sort_key(b, y[0]));
}

Vals v_sort(Builder *b, Val x, int dim, bool descending) {
  x = v_compact(b, x, dim);
  Val index = v_iota(b, index_dtype(b, val_size(b, x, dim)), val_shape(x), dim);
  return with_wide_indices(b, v_sort_with(b, VALS(x, index), dim, in_order, &descending));
}
