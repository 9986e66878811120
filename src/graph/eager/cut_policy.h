// cut_policy.h: decides when pending nodes are cut, which is all that the eager modes differ in.
//
// Strict and Debug cut after each op. DeferAndFuse cuts when a result is needed, when ops repeat, or when too much is
// pending. The policy looks only at the sequence of ops, never at a clock, so every run and every rank cuts alike.
// steps.h may postpone those cuts, to make one launch of a training step.
#pragma once

#include "graph/core/value.h"

typedef struct CutPolicy CutPolicy;
// Discard it with free.
CutPolicy *cut_policy_create(void);

void cut_policy_note_node(const Scope *scope, const Plan *plan, int64_t result_bytes);
void cut_policy_note_upload(Device *device, int64_t bytes);

// For the end of each op: makes the cuts that the mode calls for, and launches them.
MUST_USE Error *cut_policy_end_op(const Scope *scope);
// Whether the scope's ops are left pending. This needs no lock.
bool cut_policy_defers(const Scope *scope);

// Each of these cuts everything, unless a training step that repeats goes on. The third then returns true.
void cut_policy_begin_graph(const Scope *scope, GraphRole role);
void cut_policy_end_graph(const Scope *scope, GraphRole role);
bool cut_policy_end_backward(const Scope *scope, bool creates_graph);
void cut_policy_end_update(const Scope *scope);

void cut_everything(const Scope *scope, CutReason reason);
// Takes the value, and returns one with the same data that is not pending. See cut_for.
Value *cut_what_is_needed(const Scope *scope, Value *value, CutReason reason);
// Starts what has been queued since the given count of launches, and in Debug mode waits for it.
MUST_USE Error *launch_cuts(const Scope *scope, int64_t queued_before);
