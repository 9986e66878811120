// softmax.h: what other families use of softmax.
#pragma once

#include "hlo/builder.h"

// In the compute dtype. A row that is all -inf gives zeros.
Val softmax_or_zeros(Builder *b, Val x, int dim);
