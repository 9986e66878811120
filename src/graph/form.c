#include "graph/form.h"

#include <string.h>

#include "base/memory.h"

enum { MOST_FACTORS = MAX_FACTORS + MAX_RANK };

Form *form_create(DType dtype, int rank, int factor_count, const Factor *factors) {
  Form *form = mem_alloc(sizeof *form + (size_t)factor_count * sizeof(Factor));
  *form = (Form){1, dtype, rank, factor_count, .bytes = dtype_size(dtype)};
  hash_ints(&form->pattern, (int64_t[]){dtype, rank}, 2);
  for (int i = 0; i < factor_count; i++) {
    Factor factor = form->factors[i] = factors[i];
    form->is_padded |= factor.is_padded;
    form->is_permuted |= i > 0 && factor.dim < factors[i - 1].dim;
    form->bytes *= factor.extent;
    hash_ints(&form->pattern, (int64_t[]){factor.dim, factor.is_padded ? -1 : factor.size}, 2);
  }
  form->physical = form->pattern;
  for (int i = 0; form->is_padded && i < factor_count; i++) hash_int(&form->physical, factors[i].extent);
  form->exact = form->physical;
  for (int i = 0; form->is_padded && i < factor_count; i++) hash_int(&form->exact, factors[i].size);
  return form;
}

Form *form_of_view(const View *view, DimSet padded, const int64_t *order) {
  Factor factors[MAX_RANK];
  for (int i = 0; i < view->rank; i++) {
    int dim = order ? (int)order[i] : i;
    int64_t size = view->sizes[dim];
    bool is_padded = dims_have(padded, dim) && size > 1;
    factors[i] = (Factor){dim, is_padded, size, is_padded ? bucket_of(size) : size};
  }
  return form_create(view->dtype, view->rank, view->rank, factors);
}

Form *form_retain(Form *form) {
  form->references++;
  return form;
}

void form_release(Form *form) {
  if (form && --form->references == 0) free(form);
}

void form_sizes(const Form *form, int64_t sizes[MAX_RANK]) {
  for (int d = 0; d < form->rank; d++) sizes[d] = 1;
  for (int i = 0; i < form->factor_count; i++) sizes[form->factors[i].dim] *= form->factors[i].size;
}

void form_extents(const Form *form, int64_t extents[MAX_RANK]) {
  for (int d = 0; d < form->rank; d++) extents[d] = 1;
  for (int i = 0; i < form->factor_count; i++) extents[form->factors[i].dim] *= form->factors[i].extent;
}

DimSet form_padded_dims(const Form *form) {
  DimSet dims = 0;
  for (int i = 0; i < form->factor_count; i++) dims |= form->factors[i].is_padded ? DIM_BIT(form->factors[i].dim) : 0;
  return dims;
}

void form_order(const Form *form, int64_t order[MAX_RANK]) {
  for (int i = 0, count = 0; i < form->factor_count; i++)
    if (i == 0 || form->factors[i].dim != form->factors[i - 1].dim) order[count++] = form->factors[i].dim;
}

// Walks strided memory in row-major order, copying to or from dense memory. Returns the dense cursor.
static char *copy_strided(char *strided, char *dense, bool to_dense, int rank, const int64_t *sizes,
                          const int64_t *strides, size_t item) {
  if (rank == 0 || (rank == 1 && strides[0] == 1)) {
    size_t bytes = rank ? item * (size_t)sizes[0] : item;
    memcpy(to_dense ? dense : strided, to_dense ? strided : dense, bytes);
    return dense + bytes;
  }
  for (int64_t i = 0; i < sizes[0]; i++)
    dense = copy_strided(strided + (size_t)(i * strides[0]) * item, dense, to_dense, rank - 1, sizes + 1, strides + 1,
                         item);
  return dense;
}

static void copy_image(const Form *form, char *image, char *data, bool to_data) {
  int64_t sizes[MOST_FACTORS] = {0}, strides[MOST_FACTORS] = {0}, stride = 1;
  for (int i = form->factor_count - 1; i >= 0; i--) {
    // A permuted form is an upload's, which has one factor a dimension.
    int place = form->is_permuted ? form->factors[i].dim : i;
    sizes[place] = form->factors[i].size;
    strides[place] = stride;
    stride *= form->factors[i].extent;
  }
  copy_strided(image, data, to_data, form->factor_count, sizes, strides, (size_t)dtype_size(form->dtype));
}

void form_to_image(const Form *form, const void *data, void *image) {
  memset(image, form->dtype == DTYPE_BOOL ? 1 : 0xFF, (size_t)form->bytes);
  copy_image(form, image, (char *)data, false);
}

void form_from_image(const Form *form, const void *image, void *data) { copy_image(form, (char *)image, data, true); }

void host_gather(const View *view, const void *memory, void *data) {
  size_t item = (size_t)dtype_size(view->dtype);
  copy_strided((char *)memory + (size_t)view->offset * item, data, true, view->rank, view->sizes, view->strides, item);
}
