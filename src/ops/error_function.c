// error_function.c: the error function and its relatives.
#include "ops/formula.h"

const OpDef error_function_ops[] = {
    {"erf", .dtypes = FLOATS, TO_FLOAT, .instruction = "chlo.erf"},
    {"erfc", .dtypes = FLOATS, TO_FLOAT, .instruction = "chlo.erfc"},
    {"erfinv", .dtypes = FLOATS, TO_FLOAT, .instruction = "chlo.erf_inv"},
    {0},
};
