// quantized_matmul.c: products with a matrix that is stored as codes of 8 or 4 bits, with scales for groups of rows.
#include "base/memory.h"
#include "lowering/args.h"
#include "lowering/op_def.h"

typedef struct {
  Val codes;        // [k, n]; or uint8 [k / 2, n], with row i in the low bits and row i + k / 2 in the high ones
  Val scales;       // [groups, n]
  Val zero_points;  // likewise, or NULL
  Val groups;       // of each row; NULL if the groups are equal runs of rows
} Quantized;

static int64_t ceil_div(int64_t x, int64_t y) { return (x + y - 1) / y; }

static Val pinned(Builder *b, Val x) { return x ? v_unpad(b, x, DIM_BIT(val_rank(x)) - 1) : NULL; }

static Size row_count(Builder *b, Val codes) {
  return size_const(b, val_extent(b, codes, 0) * (val_dtype(codes) == DTYPE_U8 ? 2 : 1));
}

// Reads (Tensor codes, Tensor scales, Tensor? zero_points, Tensor? groups), and returns the codes.
static Val read_quantized(Builder *b, Args *args, int index, Quantized *matrix) {
  Val codes = pinned(b, arg_tensor(args, index)), scales = pinned(b, arg_tensor(args, index + 1));
  Val zero_points = pinned(b, arg_optional(args, index + 2)), groups = pinned(b, arg_optional(args, index + 3));
  DTypeSet allowed = DTYPE_BIT(DTYPE_U8) | DTYPE_BIT(DTYPE_I8) | DTYPE_BIT(DTYPE_F8E4M3FN) | DTYPE_BIT(DTYPE_F8E5M2);
  REQUIRE(b, val_rank(codes) == 2 && dtype_in(val_dtype(codes), allowed),
          "codes must be a matrix of uint8, int8, float8_e4m3fn or float8_e5m2, but got %s of %s",
          shape_text(b, val_shape(codes)), dtype_name(val_dtype(codes)));
  REQUIRE(b,
          val_rank(scales) == 2 && dtype_in(val_dtype(scales), FLOATS) && val_extent(b, scales, 0) > 0 &&
              val_extent(b, scales, 1) == val_extent(b, codes, 1),
          "scales must be floats, with a row for each group and a column for each of the codes', but got %s of %s",
          shape_text(b, val_shape(scales)), dtype_name(val_dtype(scales)));
  int64_t rows = size_extent(b, row_count(b, codes)), count = val_extent(b, scales, 0);
  REQUIRE(b,
          !zero_points || (val_rank(zero_points) == 2 && val_extent(b, zero_points, 0) == count &&
                           val_extent(b, zero_points, 1) == val_extent(b, scales, 1)),
          "zero_points must have the shape of scales, %s", shape_text(b, val_shape(scales)));
  REQUIRE(b, groups || rows % count == 0, "%lld rows make no %lld equal groups; give each row's in groups",
          (long long)rows, (long long)count);
  if (groups) {
    REQUIRE(b, val_rank(groups) == 1 && val_extent(b, groups, 0) == rows && val_dtype(groups) == DTYPE_I32,
            "groups must be int32, with an entry for each of the %lld rows", (long long)rows);
    groups = v_checked_index(b, groups, val_size(b, scales, 0), false, ERR_INDEX);
  }
  *matrix = (Quantized){codes, scales, zero_points, groups};
  return codes;
}

// A byte's two codes are half the matrix apart, so that unpacking them interleaves nothing.
static Val unpacked(Builder *b, Val codes) {
  if (val_dtype(codes) != DTYPE_U8) return codes;
  Val shifts = v_times(b, v_iota(b, DTYPE_I32, SHAPE(size_const(b, 2)), 0), 4);
  Val shifted = v_binary(b, "stablehlo.shift_right_logical", v_cast(b, codes, DTYPE_I32), v_along(b, shifts, 0, 3));
  return v_plus(b, v_merge(b, v_and(b, shifted, v_like(b, shifted, 15)), 0, 1), -8);
}

// From a row for each group to one for each row of the matrix.
static Val by_row(Builder *b, const Quantized *matrix, Val table) {
  table = v_cast(b, table, DTYPE_F32);
  if (matrix->groups) return v_take(b, table, 0, matrix->groups);
  Size length = size_const(b, size_extent(b, row_count(b, matrix->codes)) / val_extent(b, table, 0));
  Shape runs = SHAPE(val_size(b, table, 0), length, val_size(b, table, 1));
  return v_merge(b, v_expand(b, v_unsqueeze(b, table, 1), runs), 0, 1);
}

static Val dequantized(Builder *b, const Quantized *matrix, DType dtype) {
  Val values = v_cast(b, unpacked(b, matrix->codes), DTYPE_F32);
  if (matrix->zero_points) values = v_sub(b, values, by_row(b, matrix, matrix->zero_points));
  return v_cast(b, v_mul(b, values, by_row(b, matrix, matrix->scales)), dtype);
}

// _dequantize_matrix(Tensor codes, Tensor scales, Tensor? zero_points, Tensor? groups, ScalarType dtype) -> Tensor
static Val lower_dequantize_matrix(Builder *b, Args *args) {
  Quantized matrix = {0};
  read_quantized(b, args, 0, &matrix);
  check_dtype(b, arg_dtype(args, 4), FLOATS);
  return builder_failed(b) ? val_poison() : dequantized(b, &matrix, arg_dtype(args, 4));
}

typedef struct {
  Val x;
  Quantized matrix;
  int64_t width;  // of a tile
} Product;

// The state is the result. The last tile overlaps the one before it, rather than pass the end.
static void multiply_tile(Builder *b, Val step, Val *state, const void *context) {
  const Product *product = context;
  Quantized tile = product->matrix;
  Val last = v_int(b, DTYPE_I32, val_extent(b, tile.codes, 1) - product->width);
  Val start = v_min(b, v_times(b, step, (double)product->width), last);
  Size width = size_const(b, product->width);
  tile.codes = v_slice_at(b, tile.codes, 1, start, width);
  tile.scales = v_slice_at(b, tile.scales, 1, start, width);
  if (tile.zero_points) tile.zero_points = v_slice_at(b, tile.zero_points, 1, start, width);

  DType dtype = val_dtype(product->x);
  // Every float dtype holds a code exactly, so a column's only scale is best applied to the sum.
  bool scales_sums = val_extent(b, tile.scales, 0) == 1 && !tile.zero_points;
  Val weights = scales_sums ? v_cast(b, unpacked(b, tile.codes), dtype) : dequantized(b, &tile, dtype);
  Val sums = v_matmul(b, product->x, weights);
  if (scales_sums) sums = v_mul(b, sums, v_cast(b, tile.scales, val_dtype(sums)));
  state[0] = v_update_at(b, state[0], 1, start, v_cast(b, sums, dtype));
}

// _quantized_matmul(Tensor x, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? groups) -> Tensor
//
// Unpacking depends on no activation, so XLA would be free to unpack all of a model's layers before it used one. Its
// CPU compiler does, whatever the barriers. A loop over tiles of columns rules that out, if it has at least two steps.
static Val lower_quantized_matmul(Builder *b, Args *args) {
  enum { MOST_TILE_ELEMENTS = 1 << 23, LANES = 128 };
  Product product = {.x = arg_tensor(args, 0)};
  Val codes = read_quantized(b, args, 1, &product.matrix);
  if (builder_failed(b)) return val_poison();
  Size rows = row_count(b, codes);
  REQUIRE(b, val_rank(product.x) == 2 && size_eq(b, val_size(b, product.x, 1), rows),
          "x is %s, but the codes stand for %lld rows; a uint8 holds two", shape_text(b, val_shape(product.x)),
          (long long)size_extent(b, rows));
  product.x = v_unpad(b, product.x, DIM_BIT(1));

  int64_t columns = val_extent(b, codes, 1);
  Val result = v_full(b, val_dtype(product.x), SHAPE(val_size(b, product.x, 0), val_size(b, codes, 1)), 0);
  if (columns == 0) return result;
  int64_t tiles = MAX(2, ceil_div(size_extent(b, rows) * columns, MOST_TILE_ELEMENTS));
  product.width = ceil_div(columns, tiles);
  if (product.width > LANES) product.width = ceil_div(product.width, LANES) * LANES;
  return v_for(b, size_const(b, ceil_div(columns, product.width)), VALS(result), multiply_tile, &product).items[0];
}

const OpDef quantized_matmul_ops[] = {
    {"_dequantize_matrix", lower_dequantize_matrix,
     .schema = "(Tensor codes, Tensor scales, Tensor? zero_points, Tensor? groups, ScalarType dtype) -> Tensor"},
    {"_quantized_matmul", lower_quantized_matmul, FLOATS,
     .schema = "(Tensor x, Tensor codes, Tensor scales, Tensor? zero_points, Tensor? groups) -> Tensor"},
    {0},
};
