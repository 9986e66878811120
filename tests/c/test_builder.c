// Sizes and their guards, sticky errors, and the printer.
#include <math.h>

#include "check.h"
#include "hlo/number.h"
#include "hlo/v.h"

static bool serves(const Builder *b, int64_t symbol) {
  SizeFormulas *formulas = size_formulas_create(b);
  int64_t values[256];
  CHECK(size_formulas_count(formulas) <= 256);
  bool holds = size_formulas_evaluate(formulas, &symbol, values);
  size_formulas_destroy(formulas);
  return holds;
}

static void a_dimension_is_guarded_to_its_bucket(void) {
  static const int64_t buckets[][3] = {{37, 2, 128}, {129, 129, 256}, {1000, 513, 1024}, {1, 1, 1}};
  for (size_t i = 0; i < sizeof buckets / sizeof *buckets; i++) {
    Builder *b = builder_create((Target){0});
    CHECK_EQUAL(size_extent(b, size_symbol(b, 0, buckets[i][0])), buckets[i][2]);
    for (int64_t size = 0; size < 1100; size++)
      CHECK_EQUAL(serves(b, size), size >= buckets[i][1] && size <= buckets[i][2]);
    builder_destroy(b);
  }
}

static void questions_become_guards(void) {
  Builder *b = builder_create((Target){0});
  Size size = size_symbol(b, 0, 10);
  CHECK(size_lt(b, size_affine(b, size, 2, 1), size_const(b, 30)));
  CHECK(!size_is(b, size, 3));
  CHECK(serves(b, 14) && !serves(b, 15) && !serves(b, 3));
  CHECK_EQUAL(size_pin(b, size), 10);
  CHECK(serves(b, 10) && !serves(b, 14));
  builder_destroy(b);
}

static void merging_and_splitting_move_no_data(void) {
  Builder *b = builder_create((Target){0});
  Size batch = size_const(b, 4), length = size_symbol(b, 0, 37), width = size_const(b, 6);
  Val x = builder_parameter(b, DTYPE_F32, SHAPE(batch, length, width), false);
  Val rows = v_reshape(b, x, SHAPE(size_mul(b, batch, length), width));
  CHECK_EQUAL(val_extent(b, rows, 0), 4 * 128);
  Text text = {0};
  builder_print(b, NULL, VALS(v_reshape(b, v_neg(b, rows), val_shape(x))), &text);
  CHECK(!strstr(text.data, "gather") && !strstr(text.data, "slice"));
  CHECK(serves(b, 2) && serves(b, 128));
  text_destroy(&text);
  builder_destroy(b);
}

static void the_first_error_is_kept(void) {
  Builder *b = builder_create((Target){0});
  builder_enter_op(b, "add", PRECISION_DEFAULT);
  Val sum =
      v_add(b, v_full(b, DTYPE_F32, SHAPE(size_const(b, 2)), 0), v_full(b, DTYPE_F32, SHAPE(size_const(b, 3)), 0));
  Val sorted = v_sort(b, v_concat(b, VALS(sum, v_reverse(b, sum, 0)), 0), 0, false).items[0];
  CHECK_EQUAL(val_rank(v_matmul(b, sorted, v_take(b, sum, 0, sum))), 0);
  CHECK_ERROR(builder_take_error(b), ERR_RUNTIME, "add: The size of tensor a (2)");
  builder_destroy(b);
}

static void the_printer_drops_dead_code_and_nests_regions(void) {
  Builder *b = builder_create((Target){0});
  Val x = builder_parameter(b, DTYPE_F32, SHAPE(size_const(b, 3)), true);
  v_exp(b, x);
  Text text = {0};
  builder_print(b, NULL, VALS(v_sum(b, x, DIM_BIT(0))), &text);
  CHECK_CONTAINS(text.data,
                 "module @systolic {\n"
                 "func.func @main(%arg1: tensor<3xf32> {jax.buffer_donor = true}) -> (tensor<f32>) {\n"
                 "  %2 = \"stablehlo.constant\"() {value = dense<0x00000000> : tensor<f32>} : () -> (tensor<f32>)\n"
                 "  %3 = \"stablehlo.reduce\"(%arg1, %2) ({\n"
                 "  ^entry(%arg4: tensor<f32>, %arg5: tensor<f32>):\n"
                 "  %6 = \"stablehlo.add\"(%arg4, %arg5) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)\n"
                 "  \"stablehlo.return\"(%6) : (tensor<f32>) -> ()\n"
                 "  }) {dimensions = array<i64: 0>} : (tensor<3xf32>, tensor<f32>) -> (tensor<f32>)\n"
                 "  \"func.return\"(%3) : (tensor<f32>) -> ()\n"
                 "}\n}\n");
  text_destroy(&text);
  builder_destroy(b);
}

static void numbers_overflow_as_in_pytorch(void) {
  CHECK(number_fits(number_int(-128), DTYPE_I8) && !number_fits(number_int(128), DTYPE_I8));
  CHECK(number_fits(number_int(-255), DTYPE_U8) && !number_fits(number_int(-256), DTYPE_U8));
  CHECK(number_fits(number_float(INFINITY), DTYPE_F16) && !number_fits(number_float(1e5), DTYPE_F16));
  CHECK(!number_fits(number_float(NAN), DTYPE_I32));
}

int main(void) {
  a_dimension_is_guarded_to_its_bucket();
  questions_become_guards();
  merging_and_splitting_move_no_data();
  the_first_error_is_kept();
  the_printer_drops_dead_code_and_nests_regions();
  numbers_overflow_as_in_pytorch();
  return 0;
}
