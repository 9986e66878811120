// form.h: how a value lies in its buffer: each dimension's factors, with their true sizes and their extents.
#pragma once

#include "hlo/size.h"
#include "view/view.h"

typedef struct {
  int dim;
  bool is_padded;  // even if its size happens to fill its extent
  int64_t size, extent;
} Factor;

// Immutable; the count is not atomic.
typedef struct {
  int references;
  DType dtype;
  int rank, factor_count;
  bool is_padded, is_permuted;
  int64_t bytes;
  // Each includes the one before: all but the padded factors' numbers; their extents too; and their true sizes.
  Fingerprint pattern, physical, exact;
  Factor factors[];
} Form;

// Factors are listed outermost first. Those of one dimension are adjacent.
Form *form_create(DType dtype, int rank, int factor_count, const Factor *factors);
// One factor a dimension, padded to its bucket if it is in padded. A NULL order is row-major.
Form *form_of_view(const View *view, DimSet padded, const int64_t *order);
Form *form_retain(Form *form);
void form_release(Form *form);

void form_sizes(const Form *form, int64_t sizes[MAX_RANK]);
void form_extents(const Form *form, int64_t extents[MAX_RANK]);
DimSet form_padded_dims(const Form *form);
// The dimensions from outermost to innermost.
void form_order(const Form *form, int64_t order[MAX_RANK]);

// Between row-major host data and the image of a buffer. Padding is set to NaN, or -1, or true, so that a leak would
// show.
void form_to_image(const Form *form, const void *data, void *image);
void form_from_image(const Form *form, const void *image, void *data);

// Copies what a view shows of host memory to row-major data.
void host_gather(const View *view, const void *memory, void *data);
