#include "graph/repeats.h"

#include <stdbool.h>
#include <string.h>

#include "base/memory.h"

static int64_t sequence_of(const Repeats *repeats, int64_t op) {
  return repeats->sequences[op % (2 * REPEATS_LONGEST)];
}

// Short periods are taken several at a time, lest a launch cost more than it fuses.
static int block_for(int period) { return (REPEATS_SHORTEST_BLOCK + period - 1) / period * period; }

// Returns whether any period could be due, which spares most ops the search.
static bool extend_runs(Repeats *repeats, uint32_t signature) {
  const uint32_t *restrict earlier = repeats->signatures + repeats->newest;
  int32_t *restrict runs = repeats->runs;
  int32_t due = 0;
  for (int32_t i = 0; i < REPEATS_LONGEST; i++) {
    runs[i] = earlier[i] == signature ? (runs[i] < INT16_MAX ? runs[i] + 1 : runs[i]) : 0;
    due |= runs[i] > i && runs[i] >= REPEATS_SHORTEST_BLOCK;
  }
  repeats->newest = (repeats->newest + REPEATS_LONGEST - 1) % REPEATS_LONGEST;
  repeats->signatures[repeats->newest] = repeats->signatures[repeats->newest + REPEATS_LONGEST] = signature;
  return due;
}

static bool has_two_blocks(const Repeats *repeats, int period) {
  int64_t span = 2 * (int64_t)block_for(period);
  return repeats->runs[period - 1] + period >= span && repeats->count - span >= repeats->cut_until;
}

int repeats_add(Repeats *repeats, uint64_t signature, int64_t sequence, int64_t boundaries[REPEATS_MOST_CUTS]) {
  repeats->sequences[repeats->count++ % (2 * REPEATS_LONGEST)] = sequence;
  // No signature is zero, which marks an empty place.
  bool may_be_due = extend_runs(repeats, (uint32_t)(signature ^ signature >> 32) | 1);

  int count = 0;
  if (repeats->block && repeats->count < repeats->block_end + repeats->block) return 0;
  if (!repeats->block) {
    int period = 1;
    while (may_be_due && period <= REPEATS_LONGEST && !has_two_blocks(repeats, period)) period++;
    if (!may_be_due || period > REPEATS_LONGEST) return 0;
    repeats->period = period;
    repeats->block = block_for(period);
    repeats->block_end = repeats->count - repeats->block;
    boundaries[count++] = sequence_of(repeats, repeats->block_end - repeats->block);
  }
  boundaries[count++] = sequence_of(repeats, repeats->block_end);
  repeats->cut_until = repeats->block_end;
  repeats->block_end = repeats->count;
  if (repeats->runs[repeats->period - 1] < repeats->block) repeats->block = 0;
  return count;
}

int64_t repeats_reset(Repeats *repeats) {
  if (!repeats->count) return 0;
  bool awaits_cut = repeats->block && repeats->count > repeats->block_end;
  int64_t boundary = awaits_cut ? sequence_of(repeats, repeats->block_end) : 0;
  memset(repeats, 0, sizeof *repeats);
  return boundary;
}
