// policy.h: when to cut. It looks only at the sequence of ops, never at a clock, so every run and rank cuts alike.
// All of it needs the graph's lock.
#pragma once

#include "graph/value.h"

void policy_note_node(const Plan *plan, int64_t result_bytes);
void policy_note_upload(int64_t bytes);

void policy_cut_all(const Scope *scope, CutReason reason);
// Takes the value, and returns one with the same data that is not pending. See cut_for.
Value *policy_cut_for(const Scope *scope, Value *value, CutReason reason);
// Starts what has been queued since the given count of launches, and in Debug mode waits for it.
MUST_USE Error *policy_launch(const Scope *scope, int64_t queued_before);
