// aliasing.c: says which result takes the memory of each donated parameter.
//
// Left to itself XLA pairs them by size and order. When that crosses two of an optimizer's tensors, it copies both. A
// result is instead given the nearest donor that it is computed from, element by element.
#include "hlo/internal.h"

enum { MOST_STEPS = 8, MOST_VISITED = 64 };

static int64_t element_count(Builder *b, Val x) {
  int64_t count = 1;
  for (int d = 0; d < x->rank; d++) count *= size_extent(b, x->dims[d]);
  return count;
}

static bool can_hold(Builder *b, Val parameter, Val result) {
  const Instr *instr = parameter->instr;
  bool fits = instr->donated && !instr->heir && parameter->dtype == result->dtype && parameter->rank == result->rank;
  for (int d = 0; fits && d < result->rank; d++) fits = val_extent(b, parameter, d) == val_extent(b, result, d);
  return fits;
}

// Each result of a loop or a barrier goes on from the operand in its place.
static Vals sources_of(Val x) {
  Vals operands = x->instr->operands;
  return operands.count > 1 && operands.count == x->instr->results.count ? (Vals){1, operands.items + x->result}
                                                                         : operands;
}

static Instr *nearest_donor(Builder *b, Val result, int most_steps) {
  Val visited[MOST_VISITED] = {result};
  int64_t elements = element_count(b, result);
  int count = 1, next = 0;
  for (int step = 0; step <= most_steps; step++) {
    for (int end = count; next < end; next++) {
      if (can_hold(b, visited[next], result)) return visited[next]->instr;
      Vals sources = sources_of(visited[next]);
      for (int i = 0; i < sources.count && count < MOST_VISITED; i++)
        if (element_count(b, sources.items[i]) == elements) visited[count++] = sources.items[i];
    }
  }
  return NULL;
}

void pair_donors(Builder *b, Vals results) {
  int unpaired = 0;
  for (int i = 0; i < b->parameters.count; i++) unpaired += b->parameters.items[i]->instr->donated;
  bool *is_paired = SCRATCH(b, bool, results.count);
  for (int steps = 0; steps <= MOST_STEPS; steps++) {
    for (int i = 0; unpaired && i < results.count; i++) {
      Instr *donor = is_paired[i] ? NULL : nearest_donor(b, results.items[i], steps);
      if (!donor) continue;
      donor->heir = i + 1;
      is_paired[i] = true;
      unpaired--;
    }
  }
}
