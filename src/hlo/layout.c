#include "hlo/layout.h"

#include "hlo/internal.h"
#include "hlo/v.h"

enum { MOST_STEPS_TO_PARAMETER = 8 };

// The highest claim among the joined values decides their order. What is updated in place counts most, since it is both
// read and written.
enum { CLAIM_NONE, CLAIM_SUGGESTED, CLAIM_PERMUTED, CLAIM_DONATED, CLAIM_DONATED_PERMUTED };

static int64_t *copy_order(Builder *b, int rank, const int64_t *order) {
  int64_t *copy = SCRATCH(b, int64_t, rank);
  for (int i = 0; i < rank; i++) copy[i] = order ? order[i] : i;
  return copy;
}

static int64_t *inverse_of(Builder *b, int rank, const int64_t *order) {
  int64_t *inverse = SCRATCH(b, int64_t, rank);
  for (int i = 0; i < rank; i++) inverse[order[i]] = i;
  return inverse;
}

// Dimensions of one element may lie anywhere.
static bool moves_nothing(Builder *b, Val x, const int64_t *order) {
  for (int i = 0, last = -1; order && i < x->rank; i++) {
    if (val_extent(b, x, (int)order[i]) == 1) continue;
    if (order[i] < last) return false;
    last = (int)order[i];
  }
  return true;
}

static bool is_identity(int rank, const int64_t *order) {
  for (int i = 0; i < rank; i++)
    if (order[i] != i) return false;
  return true;
}

// Returns what x is a transpose of, and restates the order, which is one of x's dimensions, in that value's.
static Val before_transposes(Val x, int64_t *order) {
  for (; x->instr->permutation; x = x->instr->operands.items[0])
    for (int i = 0; i < x->rank; i++) order[i] = x->instr->permutation[order[i]];
  return x;
}

static bool is_parameter(const Instr *instr) { return !instr->name && !instr->owner; }

Val builder_parameter_in_order(Builder *b, DType dtype, Shape shape, const int64_t *order, bool donated) {
  Shape stored = shape;
  for (int i = 0; i < shape.rank; i++) stored.dims[i] = shape.dims[order[i]];
  Val parameter = builder_parameter(b, dtype, stored, donated);
  Val seen = v_permute(b, parameter, inverse_of(b, shape.rank, order));
  if (seen != parameter && !builder_failed(b)) parameter->instr->seen_as = seen->instr;
  return seen;
}

// The one operand that is not a broadcast, as in a cast or a scaling; otherwise NULL.
static Val lone_source(const Instr *instr) {
  Val source = NULL;
  for (int i = 0; instr->is_elementwise && i < instr->operands.count; i++) {
    Val operand = instr->operands.items[i]->unfenced ? instr->operands.items[i]->unfenced : instr->operands.items[i];
    if (operand->instr->places) continue;
    if (source) return NULL;
    source = operand;
  }
  return source;
}

void val_want_order(Builder *b, Val x, const int64_t *order, Reader reader) {
  if (builder_failed(b) || x->rank < 2) return;
  int64_t *wanted = copy_order(b, x->rank, order);
  for (int step = 0; x && step < MOST_STEPS_TO_PARAMETER; step++, x = lone_source(x->instr)) {
    x = before_transposes(x, wanted);
    if (!is_parameter(x->instr)) continue;
    if (reader <= x->instr->wanted_by) return;
    x->instr->wanted_by = reader;
    x->instr->wanted = wanted;
    return;
  }
}

void val_suggest_order(Builder *b, Val x, const int64_t *order) {
  if (!builder_failed(b)) x->instr->suggested = copy_order(b, x->rank, order);
}

static const int64_t *order_of_parameter(Builder *b, const Instr *parameter) {
  return parameter->seen_as ? inverse_of(b, parameter->results.items[0]->rank, parameter->seen_as->permutation) : NULL;
}

WantedOrder builder_wanted_order(Builder *b, int parameter) {
  const Instr *instr = b->parameters.items[parameter]->instr;
  WantedOrder wanted = {instr->wanted_by};
  if (!wanted.reader) return wanted;
  Val seen = parameter_as_seen(b, parameter);
  const int64_t *order = order_of_parameter(b, instr);
  for (int i = 0; i < seen->rank; i++) wanted.order[i] = order ? order[instr->wanted[i]] : instr->wanted[i];
  wanted.is_row_major = moves_nothing(b, seen, wanted.order);
  return wanted;
}

static Instr *leader_of(Instr *instr) {
  while (instr->leader && instr->leader->leader) instr = instr->leader = instr->leader->leader;
  return instr->leader ? instr->leader : instr;
}

static bool can_be_rewritten(const Instr *instr) { return instr->is_elementwise && instr->results.items[0]->rank > 1; }

// A broadcast can be made in any order, and so joins nothing.
static bool joins(Val operand) { return !operand->instr->places && operand->instr->results.count == 1; }

// Sets *order to that in which x lies if nothing is done to it, and returns the claim that this makes.
static int claim_of(Builder *b, Val x, const int64_t **order) {
  int64_t *dims = copy_order(b, x->rank, NULL);
  Instr *source = before_transposes(x, dims)->instr;
  const int64_t *of_source = source->suggested;
  int claim = of_source ? CLAIM_SUGGESTED : CLAIM_NONE;
  if (is_parameter(source) && source->donated) claim = source->seen_as ? CLAIM_DONATED_PERMUTED : CLAIM_DONATED;
  if (is_parameter(source) && !source->donated && source->seen_as) claim = CLAIM_PERMUTED;
  if (can_be_rewritten(source) && (of_source = leader_of(source)->chosen)) claim = CLAIM_SUGGESTED;
  if (!claim) return claim;
  const int64_t *places = inverse_of(b, x->rank, dims);
  for (int i = 0; i < x->rank; i++) dims[i] = places[of_source ? of_source[i] : i];
  *order = moves_nothing(b, x, dims) ? NULL : dims;
  return claim;
}

void builder_choose_orders(Builder *b) {
  for (int i = 0; i < b->parameters.count; i++) b->has_orders |= b->parameters.items[i]->instr->seen_as != NULL;
  for (int i = 0; i < b->body.count; i++) b->has_orders |= b->body.items[i]->suggested != NULL;
  if (!b->has_orders || builder_failed(b)) return;
  for (Instr **at = b->body.items; at < b->body.items + b->body.count; at++) {
    for (int i = 0; can_be_rewritten(*at) && i < (*at)->operands.count; i++) {
      Instr *own = leader_of(*at), *other = leader_of((*at)->operands.items[i]->instr);
      if (own != other && joins((*at)->operands.items[i])) own->leader = other;
    }
  }
  for (Instr **at = b->body.items; at < b->body.items + b->body.count; at++) {
    for (int i = 0; can_be_rewritten(*at) && i < (*at)->operands.count; i++) {
      Val operand = (*at)->operands.items[i];
      const int64_t *order = NULL;
      int claim = joins(operand) && !operand->instr->is_elementwise ? claim_of(b, operand, &order) : CLAIM_NONE;
      Instr *leader = leader_of(*at);
      if (claim <= leader->claim) continue;
      leader->claim = claim;
      leader->chosen = order;
    }
  }
}

void builder_orders_of_results(Builder *b, Vals results, const int64_t **orders) {
  if (!b->has_orders || builder_failed(b)) return;
  for (int i = 0; i < results.count; i++) claim_of(b, results.items[i], &orders[i]);
  find_heirs(b, results);
  for (int i = 0; i < b->parameters.count; i++) {
    const Instr *parameter = b->parameters.items[i]->instr;
    if (parameter->heir) orders[parameter->heir - 1] = order_of_parameter(b, parameter);
  }
}

const void *builder_group_of(Builder *b, int parameter) { return leader_of(parameter_as_seen(b, parameter)->instr); }

// A copy of the instruction, whose result has the dimensions of x in the order. It is in no list, and has no fence.
static Instr *clone_for(Builder *b, const Instr *instr, Val x, const int64_t *order) {
  Instr *clone = arena_copy(&b->arena, instr, sizeof *instr);
  Size *dims = SCRATCH(b, Size, x->rank);
  for (int i = 0; i < x->rank; i++) dims[i] = x->dims[order[i]];
  Val result = arena_copy(&b->arena, &(struct ValInfo){clone, 0, x->dtype, x->rank, dims}, sizeof *result);
  clone->results = (Vals){1, arena_copy(&b->arena, &result, sizeof(Val))};
  clone->reordered = NULL;
  return clone;
}

static void make_transpose(Builder *b, Instr *instr, Val operand, const int64_t *order) {
  instr->name = "stablehlo.transpose";
  instr->attributes = builder_format(b, "permutation = %s", builder_array(b, operand->rank, order));
  instr->operands = (Vals){1, arena_copy(&b->arena, &operand, sizeof(Val))};
  instr->permutation = order;
  instr->is_elementwise = false;
}

static bool are_equal(int rank, const int64_t *first, const int64_t *second) {
  for (int i = 0; i < rank; i++)
    if (first[i] != second[i]) return false;
  return true;
}

// The same as v_permute, but it undoes transposes and permutes a broadcast's dimensions.
static Val in_order(Builder *b, Val x, const int64_t *wanted) {
  int64_t *order = copy_order(b, x->rank, wanted);
  x = before_transposes(x, order);
  if (is_identity(x->rank, order)) return x;
  Instr *source = x->instr;
  if (source->reordered && are_equal(x->rank, source->reordered_as, order)) return source->reordered;
  Instr *made = clone_for(b, source->places ? source : &(Instr){.op_name = ""}, x, order);
  if (source->places) {
    int count = source->operands.items[0]->rank;
    int64_t *places = copy_order(b, count, source->places), *inverse = inverse_of(b, x->rank, order);
    for (int i = 0; i < count; i++) places[i] = inverse[places[i]];
    made->attributes = builder_format(b, "broadcast_dimensions = %s", builder_array(b, count, places));
    made->places = places;
  } else {
    make_transpose(b, made, x, order);
  }
  if (source->results.count == 1) {
    source->reordered = made->results.items[0];
    source->reordered_as = order;
  }
  return made->results.items[0];
}

static Vals all_in_order(Builder *b, Vals values, const int64_t *order) {
  Val *items = SCRATCH(b, Val, values.count);
  for (int i = 0; i < values.count; i++) {
    Val x = values.items[i];
    bool is_transposed_twice = x->instr->permutation && x->instr->operands.items[0]->instr->permutation;
    items[i] = order || is_transposed_twice ? in_order(b, x, order) : x;
  }
  return (Vals){values.count, items};
}

// Each instruction becomes the transpose of its rewritten copy, so whatever else reads it needs no change.
Vals rewrite_in_orders(Builder *b, Vals results) {
  if (!b->has_orders) return results;
  for (Instr **at = b->body.items; at < b->body.items + b->body.count; at++) {
    Instr *instr = *at;
    const int64_t *order = can_be_rewritten(instr) ? leader_of(instr)->chosen : NULL;
    if (!order) {
      if (!instr->permutation) instr->operands = all_in_order(b, instr->operands, NULL);
      continue;
    }
    Val result = instr->results.items[0];
    Instr *rewritten = clone_for(b, instr, result, order);
    rewritten->operands = all_in_order(b, instr->operands, order);
    make_transpose(b, instr, rewritten->results.items[0], inverse_of(b, result->rank, order));
  }
  return all_in_order(b, results, NULL);
}
