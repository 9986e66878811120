// streak.h: tells when sizes that varied have stopped changing. Needs the graph's lock.
#pragma once

#include "base/hash.h"

// A few sizes that take turns are as steady as one.
enum { STEADY_SIZES = 4 };

// All zeros is an empty one.
typedef struct {
  Fingerprint recent[STEADY_SIZES];
  int next;
  int64_t launches, first_epoch;
} Streak;

// Adds a sighting. patience multiplies the time that it takes to count as steady.
bool streak_is_steady(Streak *streak, Fingerprint sizes, int patience);
