// unary.c: pointwise functions of one tensor.
#include "ops/args.h"

const OpDef unary_ops[] = {
    {"abs", .dtypes = NUMBERS, .unary = v_abs},
    {"neg", .dtypes = NUMBERS, .unary = v_neg},
    {"bitwise_not", .dtypes = BOOLS | INTS, .unary = v_not},
    {"reciprocal", .dtypes = INEXACT, TO_FLOAT, .unary = v_reciprocal},
    {"sqrt", .dtypes = INEXACT, TO_FLOAT, .unary = v_sqrt},
    {"rsqrt", .dtypes = INEXACT, TO_FLOAT, .unary = v_rsqrt},
    {"exp", .dtypes = INEXACT, TO_FLOAT, .unary = v_exp},
    {"log", .dtypes = INEXACT, TO_FLOAT, .unary = v_log},
    {"sin", .dtypes = INEXACT, TO_FLOAT, .instruction = "stablehlo.sine"},
    {"cos", .dtypes = INEXACT, TO_FLOAT, .instruction = "stablehlo.cosine"},
    {"tanh", .dtypes = INEXACT, TO_FLOAT, .unary = v_tanh},
    {0},
};
