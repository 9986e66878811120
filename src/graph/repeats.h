// repeats.h: finds a block of ops that repeats, so that identical layers and loop bodies can share one program.
//
// A block is cut one block late. By then the user's temporaries from it are dead, so every block has the same outputs,
// and the first can be cut too although it is recognized only after the second.
#pragma once

#include <stdint.h>

enum { REPEATS_LONGEST = 256, REPEATS_SHORTEST_BLOCK = 16, REPEATS_MOST_CUTS = 2 };

// All zeros is an empty history.
typedef struct {
  int64_t count;
  // Newest first from signatures[newest], each stored twice so that a window never wraps.
  uint32_t signatures[2 * REPEATS_LONGEST];
  int newest;
  // runs[i] counts how many of the latest ops in a row equal the op i + 1 before them.
  int32_t runs[REPEATS_LONGEST];
  int64_t sequences[2 * REPEATS_LONGEST];
  // The block being followed: its length in ops, its period, and the count at which the uncut one ended.
  int block, period;
  int64_t block_end, cut_until;
} Repeats;

// Adds an op whose first node has the given sequence number. Writes the sequence numbers before which to cut now, and
// returns how many.
int repeats_add(Repeats *repeats, uint64_t signature, int64_t sequence, int64_t boundaries[REPEATS_MOST_CUTS]);
// Forgets the history. Returns the boundary after a whole block that has not been cut yet, or 0.
int64_t repeats_reset(Repeats *repeats);
