// primitive.h: single StableHLO instructions on one dimension. They see extents alone, and know nothing of padding.
#pragma once

#include "hlo/builder.h"

// Takes the extent of length many elements.
Val hlo_slice(Builder *b, Val x, int dim, int64_t start, int64_t step, Size length);
// Pads after the last element as far as the extent of length.
Val hlo_pad(Builder *b, Val x, int dim, int64_t before, int64_t step, Size length, Val fill);
// XLA moves a start that would overrun back into range.
Val hlo_dynamic_slice(Builder *b, Val x, int dim, Val start, Size length);
Val hlo_dynamic_update_slice(Builder *b, Val x, int dim, Val start, Val update);
// Dimension d of x becomes dimension places[d] of the result.
Val hlo_broadcast(Builder *b, Val x, const int64_t *places, Shape shape);
Val hlo_reshape(Builder *b, Val x, Shape shape);
Val hlo_iota(Builder *b, DType dtype, Size size);
