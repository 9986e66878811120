#include "graph/history.h"

#include "base/map.h"
#include "graph/births.h"
#include "graph/streak.h"

enum {
  MOST_RECORDS = 16384,
  // A structure this large does not recur by coincidence.
  DISTINCTIVE_OPS = 8,
};

// What is remembered of a structure, or of a group: a structure with its unpadded sizes.
typedef struct {
  IntVector last;       // the numbers of the latest sighting
  IntVector made;       // for a structure, the dimensions of its latest results
  VECTOR(bool) varies;  // a group's slots, or the input dimensions of a structure that grow
  VECTOR(int) leaders;  // of a compiled graph's slots; empty until its sizes have changed
  int sightings;
  int64_t deaths;
  Streak streak;
} Record;

static Map records;

static void record_destroy(void *pointer) {
  Record *record = pointer;
  VECTOR_FREE(record->last);
  VECTOR_FREE(record->made);
  VECTOR_FREE(record->varies);
  VECTOR_FREE(record->leaders);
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

bool history_call_is_steady(const Plan *plan, Fingerprint sizes) {
  bound_records();
  return streak_is_steady(&record_for(plan->structure)->streak, sizes, 1);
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
  for (int p = 0; p < subgraph->block.plans.count; p++) {
    const Plan *plan = subgraph->block.plans.items[p];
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
  for (int p = 0; p < subgraph->block.plans.count; p++) {
    const Plan *plan = subgraph->block.plans.items[p];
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

// The first number that changed by a given amount leads the others that did.
static void find_leaders(Record *group, const Record *earlier) {
  Map first_by_change = {0};
  for (int i = 0; earlier->sightings && i < seen.numbers.count; i++) {
    int slot = i - seen.dim_count;
    Fingerprint change = {0};
    hash_int(&change, seen.numbers.items[i] - earlier->last.items[i]);
    if (seen.numbers.items[i] == earlier->last.items[i] || (slot >= 0 && seen.is_offset.items[slot])) continue;
    while (group->leaders.count < group->varies.count) VECTOR_PUSH(group->leaders, -1);
    const int64_t *leader = map_get(&first_by_change, change);
    if (!leader) map_put(&first_by_change, change, &seen.numbers.items[i]);
    if (slot >= 0) group->leaders.items[slot] = leader ? (int)(leader - seen.numbers.items) : -1;
  }
  map_destroy(&first_by_change, NULL);
}

// Waiting to see such an offset change would double the programs of every loop that indexes by its counter.
static void mark_indices(Record *group, const Subgraph *subgraph) {
  for (int p = 0, slot = 0; p < subgraph->block.plans.count; p++) {
    const Plan *plan = subgraph->block.plans.items[p];
    for (int s = 0; s < plan->slot_count; s++) group->varies.items[slot++] |= plan->slots[s].is_index;
  }
}

static DType last_result_dtype(const Subgraph *subgraph) {
  const Geometry *result = subgraph->block.plans.items[subgraph->block.plans.count - 1]->results[0].geometry;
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
  if (is_general && block_op_count(&subgraph->block) >= DISTINCTIVE_OPS) mark_changed_slots(group, structure, true);
  bool is_source = subgraph->inputs.count == 0;
  mark_changed_slots(group, group,
                     !is_source || births_look_transient(birthplace_of(group_key), &group->deaths, group->sightings,
                                                         last_result_dtype(subgraph)));
  mark_indices(group, subgraph);
  for (int s = 0; s < group->varies.count; s++) is_general |= group->varies.items[s];

  if (is_general && subgraph_compiled_graph(subgraph)) {
    if (!group->sightings) mark_changed_slots(group, structure, true);
    find_leaders(group, group->sightings ? group : structure);
  }

  note_results(structure, subgraph);
  remember(&structure->last, seen.numbers.count, seen.numbers.items);
  remember(&group->last, seen.numbers.count, seen.numbers.items);
  structure->sightings++;
  group->sightings++;
  generality = (Generality){group->varies.items, structure->varies.items, group->leaders.items};
  return is_general ? &generality : NULL;
}
