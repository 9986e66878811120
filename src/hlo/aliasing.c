// aliasing.c: says which result takes the memory of each donated parameter.
//
// Left to itself XLA pairs them by size and order. When that crosses two of an optimizer's tensors, it copies both. A
// donor is instead followed from each value to its last use, which could overwrite it, until that gives a result.
#include "hlo/internal.h"

enum { MOST_STEPS = 32 };

static Fingerprint key_of(Val x) {
  Fingerprint key = {0};
  hash_word(&key, (uintptr_t)x->instr);
  hash_int(&key, x->result);
  return key;
}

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

void pair_donors(Builder *b, Vals results) {
  Map unclaimed = {0};
  for (int i = 0; i < results.count; i++) map_put(&unclaimed, key_of(results.items[i]), (void *)&results.items[i]);
  Val *reached = SCRATCH(b, Val, b->parameters.count);
  for (int i = 0; i < b->parameters.count; i++)
    if (b->parameters.items[i]->instr->donated) reached[i] = b->parameters.items[i];
  // All take each step together, so that the nearer of two gets a result.
  for (int step = 0; step < MOST_STEPS; step++) {
    for (int i = 0; i < b->parameters.count; i++) {
      if (!reached[i]) continue;
      const Val *result = map_get(&unclaimed, key_of(reached[i]));
      bool is_heir = result && have_one_type(b, *result, b->parameters.items[i]);
      if (is_heir) {
        b->parameters.items[i]->instr->heir = (int)(result - results.items) + 1;
        map_remove(&unclaimed, key_of(reached[i]));
      }
      reached[i] = is_heir ? NULL : successor(reached[i]);
    }
  }
  map_destroy(&unclaimed, NULL);
}
