// uploads.c: the size policy for data that comes from the host: uploads, and the arguments of compiled graphs, which
// are padded by way of the host.
#include <string.h>

#include "graph/shapes/size_history.h"

enum {
  // Ops write several times what stays alive, so with this much excess in all their results the budget still holds.
  MOST_EXCESS_WRITTEN = 64 << 20,
  MOST_EXCESS_UPLOADED = 4 << 20,
  MOST_PADDED_DIMS = 2,
  // A batch takes fewer sizes than this: its usual one, an epoch's last, and one for evaluation.
  MANY_BATCH_SIZES = 4,
  // Beyond this, the arguments' way through the host would soon cost more than a compile for their own sizes.
  MOST_ARGUMENT_BYTES = 64 << 20,
};

// The uploads of one dtype and rank.
typedef struct {
  int64_t shapes[MANY_SIZES][MAX_RANK];  // the latest new ones, newest first
  int shape_count;
  DimSet changed;         // the dimensions that seem to vary
  int changes;            // how many sizes they have had
  DimSet differed;        // the dimensions in which the latest two shapes differed
  bool is_latest_padded;  // in all of `changed`
  int64_t freed;
  RecentSizes recent;

  int64_t ops, result_bytes;  // the policy's counts at the latest upload
  // What the ops that followed an upload wrote, for each of its elements.
  double bytes_per_element, bytes_per_op_and_element;
  Fingerprint shape;  // of the latest upload
  int64_t elements;
  bool is_dear;
} UploadHistory;

// How the uploads of one shape are treated.
typedef struct {
  DimSet dims;
  bool was_padded;
} ShapePadding;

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

// A model turns each token id into thousands of numbers, so a few rows of them are dear to pad, however small the
// upload.
static bool is_small_batch_of_tokens(const UploadHistory *history, const View *view) {
  if (view->rank < 2 || !dtype_is_integral(view->dtype)) return false;
  int distinct = 0;
  for (int i = 0; i < history->shape_count; i++) {
    int first = 0;
    while (history->shapes[first][0] != history->shapes[i][0]) first++;
    distinct += first == i;
  }
  return wide_bucket_of(view->sizes[0]) > 4 * view->sizes[0] && distinct < MANY_BATCH_SIZES;
}

// The dimensions that have changed in at least half of the recent new shapes, and more than once.
static DimSet often_changed(const UploadHistory *history, int rank) {
  DimSet dims = 0;
  for (int d = 0; d < rank; d++) {
    int changes = 0;
    for (int i = 1; i < history->shape_count; i++) changes += history->shapes[i][d] != history->shapes[i - 1][d];
    if (changes > 1 && 2 * changes >= history->shape_count - 1) dims |= DIM_BIT(d);
  }
  return dims;
}

static DimSet choose_padding(const SizePolicy *policy, UploadHistory *history, Origin origin, const View *view) {
  DimSet changed = 0;
  for (int i = 0; i < history->shape_count; i++) {
    DimSet dims = changed_length(history->shapes[i], view, history->changed);
    if (dims && (!changed || __builtin_popcountll(dims) < __builtin_popcountll(changed))) changed = dims;
  }
  // Two lengths that change together, like an image's, count once they have done so twice running.
  DimSet differed = history->shape_count ? changed_length(history->shapes[0], view, dims_below(view->rank)) : 0;
  if (!changed && differed == history->differed) changed = differed;
  // An image whose width happens to equal an earlier one's still varies in both.
  if (changed && !(changed & ~history->changed)) changed |= history->changed & often_changed(history, view->rank);
  history->differed = differed;
  history->changes = changed && changed == history->changed ? history->changes + 1 : 2;
  history->changed = changed;

  history->shape_count = MIN(history->shape_count + 1, MANY_SIZES);
  memmove(history->shapes[1], history->shapes[0], sizeof history->shapes - sizeof history->shapes[0]);
  memcpy(history->shapes[0], view->sizes, (size_t)view->rank * sizeof(int64_t));
  bool is_transient = history_looks_transient(policy, origin, &history->freed, history->changes, view->dtype);
  if (is_small_batch_of_tokens(history, view)) changed &= ~DIM_BIT(0);
  return is_transient && __builtin_popcountll(changed) <= MOST_PADDED_DIMS ? changed : 0;
}

// The first few lengths come before there is reason to pad them. If they stayed exact, a program that takes several
// uploads would be compiled for each mixture of exact and padded ones.
static bool belongs_with_padded_shapes(const UploadHistory *history, const View *view) {
  if (history->changes < MANY_SIZES || !history->is_latest_padded) return false;
  DimSet changed = changed_length(history->shapes[0], view, history->changed);
  return changed && changed == history->changed;
}

// Token ids are small, but all that is computed from them takes their bucket. So the cost of an upload's padding is
// judged by the work that followed the one before.
static void measure_work(const SizePolicy *policy, UploadHistory *history, const View *view, Fingerprint shape) {
  // A batch's mask and labels come right after its ids, with the same shape.
  int64_t ops = policy->ops - history->ops;
  if (!fingerprint_equal(shape, history->shape) && ops && history->elements) {
    history->bytes_per_element = (double)(policy->result_bytes - history->result_bytes) / (double)history->elements;
    history->bytes_per_op_and_element = history->bytes_per_element / (double)ops;
  }
  history->ops = policy->ops;
  history->result_bytes = policy->result_bytes;
  history->elements = view_numel(view);
  history->shape = shape;
}

static bool varies_twice(const View *view, DimSet dims) {
  int64_t first = view->sizes[__builtin_ctzll(dims)];
  for (int d = 0; d < view->rank; d++)
    if (dims_have(dims, d) && view->sizes[d] != first) return true;
  return false;
}

// Batches are told from other uploads of their dtype and rank, such as a table of positions, by their fixed sizes.
static const ProgramHistory *note_sizes(SizePolicy *policy, const UploadHistory *history, const View *view,
                                        DimSet dims) {
  Hasher key = {0};
  hash_int(&key, view->dtype);
  for (int d = 0; d < view->rank; d++) hash_int(&key, dims_have(dims, d) ? -1 : view->sizes[d]);
  ProgramHistory *batches = history_of_program(policy, hash_finish(&key));
  bool is_first = !batches->dims.count;
  while (batches->dims.count < view->rank) VECTOR_PUSH(batches->dims, (DimHistory){0});
  // The earlier ones count too, though they were not padded.
  for (int i = history->shape_count - 1; is_first && i >= 0; i--) {
    bool is_batch = true;
    for (int d = 0; d < view->rank; d++) is_batch &= dims_have(dims, d) || history->shapes[i][d] == view->sizes[d];
    for (int d = 0; is_batch && d < view->rank; d++) history_note_size(&batches->dims.items[d], history->shapes[i][d]);
  }
  for (int d = 0; d < view->rank; d++) history_note_size(&batches->dims.items[d], view->sizes[d]);
  batches->varies_twice |= varies_twice(view, dims);
  return batches;
}

// Returns how many times its data the buffer then holds.
static double fill_extents(const SizePolicy *policy, const ProgramHistory *batches, const View *view, DimSet dims,
                           Fit fit, int64_t *extents) {
  double ratio = 1;
  for (int d = 0; d < view->rank; d++) {
    if (!dims_have(dims, d) || view->sizes[d] <= 1) continue;
    extents[d] = history_extent(policy, &batches->dims.items[d], fit, batches->varies_twice);
    if (extents[d]) ratio *= (double)extents[d] / (double)view->sizes[d];
  }
  return ratio;
}

// Takes the loosest fit that the time and the memory allow.
static void choose_extents(SizePolicy *policy, UploadHistory *history, const View *view, DimSet dims,
                           int64_t *extents) {
  const ProgramHistory *batches = note_sizes(policy, history, view, dims);
  double elements = (double)view_numel(view), bytes = elements * dtype_size(view->dtype);
  double ratio = fill_extents(policy, batches, view, dims, FIT_WIDE, extents);
  if (policy->has_own_buckets) return;
  double written = history->bytes_per_element * elements;
  // The mean op counts fourfold, since a few that are larger take most of the time.
  double cost = ratio * MAX(bytes, 4 * history->bytes_per_op_and_element * elements);
  double dearness = MAX(cost / (double)history_dear_cost(batches->varies_twice), written * ratio / MOST_EXCESS_WRITTEN);
  // Work that is near the limit must not take turns between two sets of programs.
  history->is_dear = dearness >= (history->is_dear ? 0.25 : 1);
  if (history->is_dear) {
    ratio = fill_extents(policy, batches, view, dims, FIT_LONGEST, extents);
    // Attention's time and memory go with the square of a length. An image has more pairs of close buckets to compile,
    // so it keeps to the longest for as long as the memory allows.
    double excess = __builtin_popcountll(dims) == 1 ? 2 * ratio * ratio - 2 : ratio - 1.5;
    bool is_wide = extents[__builtin_ctzll(dims)] >= FIRST_BUCKET && policy->step < policy->growing_until;
    if ((!is_wide && written * excess > MOST_EXCESS_WRITTEN) || bytes * (ratio - 1.5) > MOST_EXCESS_UPLOADED)
      ratio = fill_extents(policy, batches, view, dims, FIT_CLOSE, extents);
  }
  if (!budget_allows(policy, (int64_t)(bytes * (ratio - 1.5)))) memset(extents, 0, MAX_RANK * sizeof *extents);
}

UploadPadding size_policy_for_upload(SizePolicy *policy, const View *view, DimMarks marks) {
  UploadPadding answer = {0};
  if (!(dims_below(view->rank) & ~marks.fixed)) return answer;
  if (policy->upload_paddings.count >= MOST_REMEMBERED) history_forget_uploads(policy);
  Hasher hasher = {0};
  hash_ints(&hasher, (int64_t[]){view->dtype, view->rank}, 2);
  Fingerprint kind = hash_finish(&hasher);
  hash_ints(&hasher, view->sizes, view->rank);
  Fingerprint shape = hash_finish(&hasher);
  Origin origin = history_origin_of(kind);
  UploadHistory *history = map_get(&policy->uploads, kind);
  if (!history) map_put(&policy->uploads, kind, history = mem_zeroed(sizeof *history));

  measure_work(policy, history, view, shape);

  // A shape keeps its first treatment, since programs exist for that, until it proves stable.
  ShapePadding *padding = map_get(&policy->upload_paddings, shape);
  if (!padding) {
    padding = mem_copy(&(ShapePadding){choose_padding(policy, history, origin, view)}, sizeof *padding);
    map_put(&policy->upload_paddings, shape, padding);
    history->is_latest_padded = padding->dims == history->changed;
  } else if (!padding->was_padded && belongs_with_padded_shapes(history, view)) {
    padding->dims = history->changed;
  }
  padding->was_padded |= padding->dims != 0;
  if (padding->dims && history_is_stable(policy, &history->recent, shape, 1)) padding->dims = 0;
  DimSet dims = (padding->dims | marks.varying) & ~marks.fixed & dims_below(view->rank);
  if (dims) choose_extents(policy, history, view, dims, answer.extents);
  for (int d = 0; d < view->rank; d++) {
    if (!answer.extents[d]) continue;
    if (marks.is_wide && !policy->has_own_buckets) answer.extents[d] = wide_bucket_of(view->sizes[d]);
    if (marks.bucket_size) answer.extents[d] = round_up(view->sizes[d], marks.bucket_size);
    policy->latest_upload.size = view->sizes[d];
    policy->latest_upload.extent = answer.extents[d];
  }
  answer.origin = origin;
  return answer;
}

ArgumentPadding size_policy_for_call(SizePolicy *policy, Fingerprint graph, int count,
                                     const ArgumentObservation *arguments) {
  Hasher sizes = {0};
  int64_t bytes = 0;
  bool is_cheap = !size_policy_is_paused(policy) && !(policy->has_own_buckets && !policy->buckets.count);
  for (const ArgumentObservation *argument = arguments; argument < arguments + count; argument++) {
    if (argument->dynamic_dims) hash_fingerprint(&sizes, argument->geometry->hash);
    if (!argument->lacks_padding) continue;
    bytes += argument->geometry->bytes;
    is_cheap = is_cheap && __builtin_popcountll(argument->dynamic_dims) <= MOST_PADDED_DIMS + 1;
  }
  history_limit_programs(policy);
  if (history_is_stable(policy, &history_of_program(policy, graph)->recent, hash_finish(&sizes), 1))
    return ARGUMENTS_STABLE;
  return bytes && is_cheap && bytes <= MOST_ARGUMENT_BYTES ? ARGUMENTS_PADDED : ARGUMENTS_AS_THEY_ARE;
}
