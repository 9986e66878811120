#include "graph/exec/staging.h"

#include <string.h>

#include "base/fault.h"
#include "base/memory.h"

enum { MOST_FACTORS = MAX_FACTORS + MAX_RANK };

Error *staging_allocate(int64_t bytes, void **out) {
  *out = fault_is_due(FAULT_ALLOCATION) ? NULL : malloc((size_t)MAX(bytes, 1));
  if (*out) return NULL;
  return error_create(ERR_OUT_OF_MEMORY, "the host has no room to stage a transfer of %lld bytes", (long long)bytes);
}

bool staging_is_needed(const PaddedShape *shape) { return shape->is_padded || shape->is_permuted; }

// Two arrays of the same sizes. The strides count bytes.
typedef struct {
  int rank;
  int64_t item, sizes[MOST_FACTORS], to_strides[MOST_FACTORS], from_strides[MOST_FACTORS];
  int across;  // the dimension that is innermost in the strided one of the two
} Walk;

// A memcpy whose size is known is one instruction.
static inline void copy_item(char *to, const char *from, int64_t item) {
  if (item == 4)
    memcpy(to, from, 4);
  else if (item == 2)
    memcpy(to, from, 2);
  else
    memcpy(to, from, (size_t)item);
}

// In tiles, so that both sides stay in the cache.
static void copy_transposed(const Walk *w, char *to, const char *from) {
  enum { TILE = 16 };
  int row = w->across, column = w->rank - 1;
  for (int64_t top = 0; top < w->sizes[row]; top += TILE)
    for (int64_t left = 0; left < w->sizes[column]; left += TILE)
      for (int64_t i = top; i < MIN(top + TILE, w->sizes[row]); i++)
        for (int64_t j = left; j < MIN(left + TILE, w->sizes[column]); j++)
          copy_item(to + i * w->to_strides[row] + j * w->to_strides[column],
                    from + i * w->from_strides[row] + j * w->from_strides[column], w->item);
}

static void walk(const Walk *w, int dim, char *to, const char *from) {
  int last = w->rank - 1;
  if (dim > last)
    copy_item(to, from, w->item);
  else if (dim == last && w->across != last)
    copy_transposed(w, to, from);
  else if (dim == last && w->to_strides[dim] == w->item && w->from_strides[dim] == w->item)
    memcpy(to, from, (size_t)(w->sizes[dim] * w->item));
  else if (dim == w->across && dim != last)
    walk(w, dim + 1, to, from);
  else
    for (int64_t i = 0; i < w->sizes[dim]; i++)
      walk(w, dim + 1, to + i * w->to_strides[dim], from + i * w->from_strides[dim]);
}

// Copies between strided memory and row-major memory.
static void copy_strided(char *strided, char *dense, bool to_dense, int rank, const int64_t *sizes,
                         const int64_t *strides, int64_t item) {
  Walk w = {rank, item, .across = rank - 1};
  int64_t dense_stride = item;
  for (int d = rank - 1; d >= 0; dense_stride *= sizes[d--]) {
    w.sizes[d] = sizes[d];
    w.to_strides[d] = to_dense ? dense_stride : strides[d] * item;
    w.from_strides[d] = to_dense ? strides[d] * item : dense_stride;
    if (strides[d] == 1 && sizes[d] > 1 && strides[rank - 1] != 1) w.across = d;
  }
  walk(&w, 0, to_dense ? dense : strided, to_dense ? strided : dense);
}

static void copy_image(const PaddedShape *shape, char *image, char *data, bool to_data) {
  int64_t sizes[MOST_FACTORS] = {0}, strides[MOST_FACTORS] = {0}, stride = 1;
  for (int i = shape->factor_count - 1; i >= 0; i--) {
    int place = 0;
    for (int other = 0; other < shape->factor_count; other++)
      place += shape->factors[other].dim < shape->factors[i].dim + (other < i);
    sizes[place] = shape->factors[i].size;
    strides[place] = stride;
    stride *= shape->factors[i].extent;
  }
  copy_strided(image, data, to_data, shape->factor_count, sizes, strides, dtype_size(shape->dtype));
}

void staging_pack(const PaddedShape *shape, const void *data, void *image) {
  memset(image, shape->dtype == DTYPE_BOOL ? 1 : 0xFF, (size_t)shape->bytes);
  copy_image(shape, image, (char *)data, false);
}

static void unpack_whole(const PaddedShape *shape, const void *image, void *data) {
  copy_image(shape, (char *)image, data, true);
}

// Copies what a view shows of host memory to row-major data.
static void gather(const View *view, const void *memory, void *data) {
  int64_t item = dtype_size(view->dtype);
  copy_strided((char *)memory + view->offset * item, data, true, view->rank, view->sizes, view->strides, item);
}

Error *staging_unpack(const PaddedShape *shape, const View *view, const void *image, void *data) {
  if (!view) {
    unpack_whole(shape, image, data);
    return NULL;
  }
  void *whole = NULL;
  if (staging_is_needed(shape)) {
    TRY(staging_allocate(shape->bytes, &whole));
    unpack_whole(shape, image, whole);
  }
  gather(view, whole ? whole : image, data);
  free(whole);
  return NULL;
}

SpanId staging_open_span(SpanKind kind, int64_t bytes) {
  if (!timeline_is_on()) return 0;
  return timeline_open((Span){kind, mem_copy_string(kind == SPAN_UPLOAD ? "Upload" : "Download"), .bytes = bytes});
}
