#include "graph/history.h"

#include <string.h>

#include "base/map.h"
#include "graph/state.h"

enum {
  MOST_RECORDS = 16384,
  // A few sizes that take turns are as steady as one.
  STEADY_SIZES = 4,
  STEADY_STEPS = 32,
  STEADY_LAUNCHES = 1024,
  // A structure this large does not recur by coincidence.
  DISTINCTIVE_OPS = 8,
  // So many values of one size are not a model's widths.
  MANY_VALUES = 8,
  CHEAP_PADDING_BYTES = 4 << 20,
};

typedef struct {
  Fingerprint recent[STEADY_SIZES];
  int next;
  int64_t launches, first_epoch;
} Streak;

// What is remembered under one key: a structure, a group, or the uploads of one dtype and rank.
typedef struct {
  IntVector last;       // the numbers of the latest sighting
  IntVector made;       // for a structure, the dimensions of its latest results
  VECTOR(bool) varies;  // a group's slots, or the input dimensions of a structure that grow
  int sightings;
  DimSet changed;   // for uploads, the dimensions that seem to vary
  DimSet differed;  // and those in which the latest two shapes differed
  int64_t deaths;
  Streak streak;
} Record;

static Map records;
static int64_t deaths[UINT8_MAX + 1];

static void record_destroy(void *pointer) {
  Record *record = pointer;
  VECTOR_FREE(record->last);
  VECTOR_FREE(record->made);
  VECTOR_FREE(record->varies);
  free(record);
}

void history_clear(void) { map_destroy(&records, record_destroy); }

// Pointers from record_for stay valid until this is called.
static void bound_records(void) {
  if (records.count >= MOST_RECORDS) history_clear();
}

static Record *record_for(Fingerprint key) {
  Record *record = map_get(&records, key);
  if (!record) map_put(&records, key, record = mem_zeroed(sizeof *record));
  return record;
}

static void remember(IntVector *kept, int count, const int64_t *values) {
  kept->count = 0;
  for (int i = 0; i < count; i++) VECTOR_PUSH(*kept, values[i]);
}

uint8_t history_birthplace(Fingerprint group) { return (uint8_t)(1 + group.low % UINT8_MAX); }

void history_note_death(uint8_t birthplace) { deaths[birthplace]++; }

// Whether values that are made from nothing look like batches. Token ids, positions and masks always do.
static bool looks_transient(Record *record, uint8_t birthplace, DType dtype) {
  bool has_deaths = deaths[birthplace] != record->deaths;
  record->deaths = deaths[birthplace];
  return has_deaths || dtype == DTYPE_I64 || dtype == DTYPE_BOOL || record->sightings >= MANY_VALUES;
}

static bool streak_is_steady(Streak *streak, Fingerprint sizes, int patience) {
  int at = 0;
  while (at < STEADY_SIZES && !fingerprint_equal(streak->recent[at], sizes)) at++;
  if (at == STEADY_SIZES) {
    streak->recent[streak->next++ % STEADY_SIZES] = sizes;
    streak->next %= STEADY_SIZES;
    streak->launches = 0;
    streak->first_epoch = graph.epoch;
  }
  streak->launches++;
  // Launches alone would mistake the layers of one deep model for so many steps.
  int64_t steps = MIN(streak->launches, graph.epoch - streak->first_epoch);
  return steps >= (int64_t)patience * STEADY_STEPS || streak->launches >= (int64_t)patience * STEADY_LAUNCHES;
}

static bool has_padded_input(const Subgraph *subgraph) {
  for (int i = 0; i < subgraph->inputs.count; i++)
    if (subgraph->inputs.items[i]->form->is_padded) return true;
  return false;
}

bool history_is_steady(const Subgraph *subgraph, const Program *program, Fingerprint sizes) {
  bound_records();
  // Where only offsets vary there is little to gain. Whatever pads the inputs will tire of it first, and then this
  // program is not used at all.
  int patience = 32;
  for (int i = 0; i < program->output_count; i++)
    if (program->output_forms[i]->is_padded) patience = 1;
  if (has_padded_input(subgraph)) patience = 4;
  return streak_is_steady(&record_for(program->group)->streak, sizes, patience);
}

// Scratch, under the lock.
static struct {
  IntVector numbers;  // each input's dimensions, then the slots
  VECTOR(bool) is_offset;

  int dim_count;
} seen;

static void list_numbers(const Subgraph *subgraph) {
  seen.numbers.count = seen.is_offset.count = 0;
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const Form *form = subgraph->inputs.items[i]->form;
    int64_t sizes[MAX_RANK];
    form_sizes(form, sizes);
    for (int d = 0; d < form->rank; d++) VECTOR_PUSH(seen.numbers, sizes[d]);
  }
  seen.dim_count = seen.numbers.count;
  for (int p = 0; p < subgraph->plans.count; p++) {
    const Plan *plan = subgraph->plans.items[p];
    for (int s = 0; s < plan->slot_count; s++) {
      VECTOR_PUSH(seen.numbers, plan->slots[s].value);
      VECTOR_PUSH(seen.is_offset, plan->slots[s].is_offset);
    }
  }
}

static bool contains(const IntVector *values, int64_t value) {
  for (int i = 0; i < values->count; i++)
    if (values->items[i] == value) return true;
  return false;
}

static void note_results(Record *structure, const Subgraph *subgraph) {
  enum { MOST_DIMENSIONS = 64 };
  structure->made.count = 0;
  for (int p = 0; p < subgraph->plans.count; p++) {
    const Plan *plan = subgraph->plans.items[p];
    const Geometry *result = plan->results[0].geometry;
    for (int d = 0; result && d < result->view.rank && structure->made.count < MOST_DIMENSIONS; d++)
      if (!contains(&structure->made, result->view.sizes[d])) VECTOR_PUSH(structure->made, result->view.sizes[d]);
  }
}

// A sequence grows when an input is longer than last time, and as long as something that was made then. Others of the
// same length, such as the next layer's, grow with it.
static bool find_growth(Record *structure) {
  while (structure->varies.count < seen.dim_count) VECTOR_PUSH(structure->varies, false);
  bool grows = false;
  for (int i = 0; structure->sightings && i < seen.dim_count; i++) {
    int64_t size = seen.numbers.items[i], last = structure->last.items[i];
    if (size != last) structure->varies.items[i] = size > last && contains(&structure->made, size);
    grows |= structure->varies.items[i];
  }
  return grows;
}

static void mark_changed_slots(Record *group, const Record *earlier, bool lengths_too) {
  for (int s = 0; earlier->sightings && s < group->varies.count; s++) {
    bool changed = earlier->last.items[seen.dim_count + s] != seen.numbers.items[seen.dim_count + s];
    group->varies.items[s] |= changed && (lengths_too || seen.is_offset.items[s]);
  }
}

// Waiting to see such an offset change would double the programs of every loop that indexes by its counter.
static void mark_indices(Record *group, const Subgraph *subgraph) {
  for (int p = 0, slot = 0; p < subgraph->plans.count; p++) {
    const Plan *plan = subgraph->plans.items[p];
    for (int s = 0; s < plan->slot_count; s++) group->varies.items[slot++] |= plan->slots[s].is_index;
  }
}

static DType last_result_dtype(const Subgraph *subgraph) {
  const Geometry *result = subgraph->plans.items[subgraph->plans.count - 1]->results[0].geometry;
  return result ? result->view.dtype : DTYPE_NONE;
}

const Generality *history_generalize(const Subgraph *subgraph, Fingerprint group_key) {
  static Generality generality;
  bound_records();
  Record *structure = record_for(subgraph->structure), *group = record_for(group_key);
  list_numbers(subgraph);
  while (group->varies.count < seen.is_offset.count) VECTOR_PUSH(group->varies, false);

  bool is_general = find_growth(structure) || has_padded_input(subgraph);
  // Where unpadded inputs differ too, this is more likely another place in the model than the same one again.
  if (is_general && subgraph->plans.count >= DISTINCTIVE_OPS) mark_changed_slots(group, structure, true);
  bool is_source = subgraph->inputs.count == 0;
  mark_changed_slots(group, group,
                     !is_source || looks_transient(group, history_birthplace(group_key), last_result_dtype(subgraph)));
  mark_indices(group, subgraph);
  for (int s = 0; s < group->varies.count; s++) is_general |= group->varies.items[s];

  note_results(structure, subgraph);
  remember(&structure->last, seen.numbers.count, seen.numbers.items);
  remember(&group->last, seen.numbers.count, seen.numbers.items);
  structure->sightings++;
  group->sightings++;
  generality = (Generality){group->varies.items, structure->varies.items};
  return is_general ? &generality : NULL;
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

static bool is_cheap_to_pad(const View *view, DimSet dims) {
  double bytes = dtype_size(view->dtype) * (double)view_numel(view), padded = bytes;
  for (int d = 0; d < view->rank; d++)
    if (dims_have(dims, d) && view->sizes[d] > 1) padded *= (double)bucket_of(view->sizes[d]) / (double)view->sizes[d];
  return __builtin_popcountll(dims) <= 2 && padded <= MAX(4 * bytes, CHEAP_PADDING_BYTES);
}

// site->last holds the latest few new shapes, newest first.
static DimSet choose_padding(Record *site, uint8_t birthplace, const View *view) {
  DimSet changed = 0;
  for (int at = 0; at < site->last.count; at += view->rank) {
    DimSet dims = changed_length(site->last.items + at, view, site->changed);
    if (dims && (!changed || __builtin_popcountll(dims) < __builtin_popcountll(changed))) changed = dims;
  }
  // Two lengths that change together, like an image's, count once they have done so twice running.
  DimSet differed = site->last.count ? changed_length(site->last.items, view, dims_below(view->rank)) : 0;
  if (!changed && differed == site->differed) changed = differed;
  site->differed = differed;
  site->sightings = changed && changed == site->changed ? site->sightings + 1 : 2;
  site->changed = changed;

  for (int d = 0; site->last.count < MANY_VALUES * view->rank && d < view->rank; d++) VECTOR_PUSH(site->last, 0);
  memmove(site->last.items + view->rank, site->last.items, (size_t)(site->last.count - view->rank) * sizeof(int64_t));
  memcpy(site->last.items, view->sizes, (size_t)view->rank * sizeof(int64_t));
  return looks_transient(site, birthplace, view->dtype) && is_cheap_to_pad(view, changed) ? changed : 0;
}

DimSet history_pad_upload(const View *view, uint8_t *birthplace) {
  if (view->rank == 0) return 0;
  bound_records();
  Fingerprint site_key = {0};
  hash_ints(&site_key, (int64_t[]){view->dtype, view->rank}, 2);
  Fingerprint shape_key = site_key;
  hash_ints(&shape_key, view->sizes, view->rank);
  *birthplace = history_birthplace(site_key);

  // A shape keeps its first treatment, since programs exist for that, until it proves steady.
  Record *site = record_for(site_key), *shape = record_for(shape_key);
  if (!shape->sightings) shape->changed = choose_padding(site, *birthplace, view);
  shape->sightings = 1;
  if (shape->changed && streak_is_steady(&site->streak, shape_key, 1)) shape->changed = 0;
  return shape->changed;
}
