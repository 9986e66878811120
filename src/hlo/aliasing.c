// aliasing.c: says which result takes the memory of each donated parameter.
//
// Left to itself XLA pairs them by size and order. When that crosses two of an optimizer's tensors, it copies both. A
// donor is instead followed from each value to its last use, which could overwrite it, until that gives a result.
#include "hlo/internal.h"
#include "hlo/primitive.h"
#include "hlo/v.h"

enum { MOST_STEPS = 32 };

static Fingerprint key_of(Val x) { return fingerprint_of_ints((int64_t[]){(intptr_t)x->instr, x->result}, 2); }

static bool have_one_type(Builder *b, Val x, Val y) {
  bool same = x->dtype == y->dtype && x->rank == y->rank;
  for (int d = 0; same && d < x->rank; d++) same = val_extent(b, x, d) == val_extent(b, y, d);
  return same;
}

// NULL if nothing uses it.
static Val successor(Val x) {
  const Instr *user = x->instr->last_user;
  for (int i = 0; user && i < user->operands.count; i++) {
    Val operand = user->operands.items[i];
    // Each result of a loop or a barrier goes on from the operand in its place.
    if (operand->instr == x->instr && operand->result == x->result)
      return user->results.items[user->results.count == user->operands.count ? i : 0];
  }
  return NULL;
}

static Val before_rearranging(Val x) {
  while (instr_is(x->instr, "stablehlo.transpose") || instr_is(x->instr, "stablehlo.reshape"))
    x = x->instr->operands.items[0];
  return x;
}

static void note_product(Builder *b, Instr *product) {
  for (int i = 0; i < product->operands.count; i++) {
    Val operand = before_rearranging(product->operands.items[i]);
    Instr *earlier = operand->instr->product;
    if (operand->instr->donated) {
      operand->instr->reader = product;
      operand->instr->reader_count++;
    }
    if (earlier && !earlier->next_operand) earlier->next_operand = operand;
  }
  product->product = product;
  b->last_product = product->results.items[0];
}

void note_dependencies(Builder *b, Instr *instr) {
  instr->age = b->emitted++;
  for (int i = 0; i < instr->operands.count; i++) {
    Instr *product = instr->operands.items[i]->instr->product;
    if (product && (!instr->product || product->age > instr->product->age)) instr->product = product;
  }
  if (instr_is(instr, "stablehlo.dot_general") || instr_is(instr, "stablehlo.convolution")) {
    note_product(b, instr);
    note_product_cost(b, instr);
  }
  if (instr_is(instr, "stablehlo.reduce") && instr->product && !instr->product->next_sum)
    instr->product->next_sum = instr->results.items[0];
}

// The weight, less a zero that is computed from one row of the product.
static Val after_product(Builder *b, Val weight, Val product) {
  if (!dtype_is_float(weight->dtype) || dtype_in(weight->dtype, FLOAT8S) || !b->target.takes_scalars) return weight;
  for (int d = 0; d < product->rank; d++) {
    if (!val_extent(b, product, d)) return weight;
    if (d < product->rank - 1) product = hlo_slice(b, product, d, 0, 1, size_const(b, 1));
  }
  Val zero = builder_bind(b, false, SOURCE_ZERO, weight->dtype);
  return v_sub(b, weight, v_keep(b, v_any(b, product), zero));
}

// A weight's update does not depend on the product that carries the gradient past it. XLA likes to run the update
// first, which frees the weight's gradient, and must then copy the weight. So the update is made to wait. A barrier
// waits for a later value that lies in memory anyway, since one on the product itself would keep that from being fused.
static void overwrite_after_reading(Builder *b, Instr *weight) {
  Instr *seen = weight->seen_as ? weight->seen_as : weight, *update = seen->last_user, *reader = weight->reader;
  bool has_barriers = builder_can(b, CAN_ORDER_BY_BARRIERS);
  Val awaited = reader->next_sum ? reader->next_sum : reader->next_operand, later = weight->results.items[0];
  if (!has_barriers) awaited = reader->results.items[0];
  // Only an older value is sure not to depend on the update.
  if (!awaited || awaited->instr->age >= update->age) return;
  later = has_barriers ? v_barrier(b, VALS(later, awaited)).items[0] : after_product(b, later, awaited);
  if (seen != weight) later = v_permute(b, later, seen->permutation);
  Val *operands = SCRATCH(b, Val, update->operands.count);
  for (int i = 0; i < update->operands.count; i++)
    operands[i] = update->operands.items[i]->instr == seen ? later : update->operands.items[i];
  update->operands.items = operands;
}

Val parameter_as_seen(Builder *b, int parameter) {
  const Instr *instr = b->parameters.items[parameter]->instr;
  return (instr->seen_as ? instr->seen_as : instr)->results.items[0];
}

void find_heirs(Builder *b, Vals results) {
  if (b->has_heirs) return;
  b->has_heirs = true;
  Map unclaimed = {0};
  for (int i = 0; i < results.count; i++) map_put(&unclaimed, key_of(results.items[i]), (void *)&results.items[i]);
  Val *reached = SCRATCH(b, Val, b->parameters.count);
  for (int i = 0; i < b->parameters.count; i++)
    if (b->parameters.items[i]->instr->donated) reached[i] = parameter_as_seen(b, i);
  // All take each step together, so that the nearer of two gets a result.
  for (int step = 0; step < MOST_STEPS; step++) {
    for (int i = 0; i < b->parameters.count; i++) {
      if (!reached[i]) continue;
      const Val *result = map_get(&unclaimed, key_of(reached[i]));
      bool is_heir = result && have_one_type(b, *result, parameter_as_seen(b, i));
      if (is_heir) {
        b->parameters.items[i]->instr->heir = (int)(result - results.items) + 1;
        map_remove(&unclaimed, key_of(reached[i]));
      }
      reached[i] = is_heir ? NULL : successor(reached[i]);
    }
  }
  map_destroy(&unclaimed, NULL);
}

void pair_donors(Builder *b, Vals results) {
  find_heirs(b, results);
  for (int i = 0; i < b->parameters.count; i++) {
    Instr *parameter = b->parameters.items[i]->instr;
    // A lone reader is the forward pass, on which the update already depends.
    if (parameter->heir && parameter->reader_count > 1) overwrite_after_reading(b, parameter);
  }
}
