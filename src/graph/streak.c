#include "graph/streak.h"

#include "graph/state.h"

enum { STEADY_STEPS = 32, STEADY_LAUNCHES = 1024 };

bool streak_is_steady(Streak *streak, Fingerprint sizes, int patience) {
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
