#include "graph/births.h"

#include <string.h>

#include "base/map.h"
#include "base/memory.h"
#include "graph/streak.h"

enum {
  MOST_SHAPES = 16384,
  // So many values of one size are not a model's widths.
  MANY_VALUES = 8,
  CHEAP_PADDING_BYTES = 4 << 20,
  // A batch takes fewer sizes than this: its usual one, an epoch's last, one for evaluation.
  MANY_BATCH_SIZES = 4,
};

// The uploads of one dtype and rank.
typedef struct {
  int64_t shapes[MANY_VALUES][MAX_RANK];  // the latest new ones, newest first
  int shape_count;
  DimSet changed;   // the dimensions that seem to vary
  int changes;      // how many sizes they have had
  DimSet differed;  // the dimensions in which the latest two shapes differed
  int64_t deaths;
  Streak streak;
} Site;

static Map sites, paddings;  // the second maps a shape to its DimSet
static int64_t death_counts[UINT8_MAX + 1];

void births_clear(void) {
  map_destroy(&sites, free);
  map_destroy(&paddings, free);
}

uint8_t birthplace_of(Fingerprint site) { return (uint8_t)(1 + site.low % UINT8_MAX); }

void births_note_death(uint8_t birthplace) { death_counts[birthplace]++; }

// Token ids, positions and masks always do.
bool births_look_transient(uint8_t birthplace, int64_t *deaths, int distinct_sizes, DType dtype) {
  bool has_deaths = death_counts[birthplace] != *deaths;
  *deaths = death_counts[birthplace];
  return has_deaths || dtype == DTYPE_I64 || dtype == DTYPE_BOOL || distinct_sizes >= MANY_VALUES;
}

// The dimensions in which a shape differs from an earlier one, if they look like one length that changed, apart from
// those that are known to vary. Otherwise 0.
static DimSet changed_length(const int64_t *earlier, const View *view, DimSet known) {
  DimSet changed = 0;
  int first = -1;
  for (int d = 0; d < view->rank; d++) {
    if (earlier[d] == view->sizes[d]) continue;
    changed |= DIM_BIT(d);
    if (dims_have(known, d)) continue;
    if (first < 0) first = d;
    if (earlier[d] != earlier[first] || view->sizes[d] != view->sizes[first]) return 0;
  }
  return changed;
}

bool is_cheap_to_pad(const View *view, DimSet dims) {
  double bytes = dtype_size(view->dtype) * (double)view_numel(view), padded = bytes;
  for (int d = 0; d < view->rank; d++)
    if (dims_have(dims, d) && view->sizes[d] > 1) padded *= (double)bucket_of(view->sizes[d]) / (double)view->sizes[d];
  return __builtin_popcountll(dims) <= 2 && padded <= MAX(4 * bytes, CHEAP_PADDING_BYTES);
}

// A model turns each token id into thousands of numbers, so a few rows of them are dear to pad, however small the
// upload.
static bool is_small_batch_of_tokens(const Site *site, const View *view) {
  if (view->rank < 2 || !dtype_is_integral(view->dtype)) return false;
  int distinct = 0;
  for (int i = 0; i < site->shape_count; i++) {
    int first = 0;
    while (site->shapes[first][0] != site->shapes[i][0]) first++;
    distinct += first == i;
  }
  return bucket_of(view->sizes[0]) > 4 * view->sizes[0] && distinct < MANY_BATCH_SIZES;
}

static DimSet choose_padding(Site *site, uint8_t birthplace, const View *view) {
  DimSet changed = 0;
  for (int i = 0; i < site->shape_count; i++) {
    DimSet dims = changed_length(site->shapes[i], view, site->changed);
    if (dims && (!changed || __builtin_popcountll(dims) < __builtin_popcountll(changed))) changed = dims;
  }
  // Two lengths that change together, like an image's, count once they have done so twice running.
  DimSet differed = site->shape_count ? changed_length(site->shapes[0], view, dims_below(view->rank)) : 0;
  if (!changed && differed == site->differed) changed = differed;
  site->differed = differed;
  site->changes = changed && changed == site->changed ? site->changes + 1 : 2;
  site->changed = changed;

  site->shape_count = MIN(site->shape_count + 1, MANY_VALUES);
  memmove(site->shapes[1], site->shapes[0], sizeof site->shapes - sizeof site->shapes[0]);
  memcpy(site->shapes[0], view->sizes, (size_t)view->rank * sizeof(int64_t));
  bool is_transient = births_look_transient(birthplace, &site->deaths, site->changes, view->dtype);
  if (is_small_batch_of_tokens(site, view)) changed &= ~DIM_BIT(0);
  return is_transient && is_cheap_to_pad(view, changed) ? changed : 0;
}

DimSet births_pad_upload(const View *view, uint8_t *birthplace) {
  if (view->rank == 0) return 0;
  if (paddings.count >= MOST_SHAPES) births_clear();
  Fingerprint site_key = {0};
  hash_ints(&site_key, (int64_t[]){view->dtype, view->rank}, 2);
  Fingerprint shape_key = site_key;
  hash_ints(&shape_key, view->sizes, view->rank);
  *birthplace = birthplace_of(site_key);
  Site *site = map_get(&sites, site_key);
  if (!site) map_put(&sites, site_key, site = mem_zeroed(sizeof *site));

  // A shape keeps its first treatment, since programs exist for that, until it proves steady.
  DimSet *padding = map_get(&paddings, shape_key);
  if (!padding) {
    padding = mem_copy(&(DimSet){choose_padding(site, *birthplace, view)}, sizeof(DimSet));
    map_put(&paddings, shape_key, padding);
  }
  if (*padding && streak_is_steady(&site->streak, shape_key, 1)) *padding = 0;
  return *padding;
}
