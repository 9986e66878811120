// normalization.h: what other families use of normalization.
#pragma once

#include "hlo/builder.h"

// The statistics keep the dimensions that they are taken over. The variance is the biased one.
typedef struct {
  Val mean, variance, rstd, normalized;
} Standardized;
// x and eps are in the compute dtype.
Standardized standardize(Builder *b, Val x, DimSet dims, Val eps);
