// memo.h: the plans of recent calls, so that an op that has been seen before is not lowered again just to learn its
// results' shapes. They are found by a hash of everything in the call but its numbers' values.
//
// A step that repeats needs no hash. The memo keeps the sequence of its answers, and first compares a call with the one
// that came next the last time. At a difference it looks the call up, and follows on from that plan's last use.
#pragma once

#include "base/map.h"
#include "lowering/plan.h"

enum { MEMO_SEQUENCE_LENGTH = 8192 };

// It starts as all zeros, and is for one thread at a time. When the young generation is full, the old one is dropped,
// which bounds the memo without any work on a hit.
typedef struct {
  Map young, old;
  Plan *sequence[MEMO_SEQUENCE_LENGTH];  // a ring, which is emptied whenever the memo drops a plan
  unsigned next, expected;               // places in it
} PlanMemo;

// Sets *out to the call's plan, which stays valid until the next call unless it is retained.
MUST_USE Error *plan_memo_get(PlanMemo *memo, const Call *call, const Backing *backings, Target target, Plan **out);
void plan_memo_clear(PlanMemo *memo);
