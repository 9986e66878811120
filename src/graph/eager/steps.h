// steps.h: makes one launch of a training step that repeats: its forward pass, its backward pass and its update.
//
// Only the end of its backward pass shows that a step repeats an earlier one. So once a backward pass has been followed
// by an update, the cuts within the next step are postponed. If the step turns out to be new they are made then, and
// give the programs that they would have given before. If it repeats they are dropped, and the cut waits for the
// update.
//
//          a forward op                a backward pass                an optimizer's step, a read,
//   idle ----------------> begun -------------------------> repeated ------------------------------> idle
//                            |         that repeats                   or a forward op: one launch
//                            |
//                            '--> idle: any other backward pass, a read, or far more ops than the last step had
#pragma once

#include "graph/core/value.h"

// No program has more nodes.
enum { MOST_PENDING_NODES = 8192 };

typedef struct Steps Steps;
Steps *steps_create(void);
void steps_destroy(Steps *steps);
// Forgets the earlier steps.
void steps_forget(Device *device);

// Whether a compiled graph has begun the step, whose eager ops are then deferred in Strict too. This needs no lock.
bool steps_defer_ops(const Device *device);

void steps_note_node(const Scope *scope, const Plan *plan, int64_t result_bytes);
// For a write to a module's parameter, which may be an update that was written by hand.
void steps_note_weight_write(Device *device);
// For the end of an op that has nodes, before any other cut. Returns whether it has cut.
bool steps_end_op(const Scope *scope, int64_t first_sequence);
// For either end of a compiled graph. They return false if the graph is to be a launch of its own.
bool steps_begin_graph(const Scope *scope, GraphRole role);
bool steps_end_graph(const Scope *scope, GraphRole role);

// Cuts the nodes before the boundary, now or with the step.
void steps_cut_before(int64_t boundary, const Scope *scope, CutReason reason);
// For a read or a wait: makes the cuts that have been postponed.
void steps_flush(const Scope *scope, CutReason reason);

// These three return false if the caller should cut everything. After such a backward pass it waits for the launches,
// and tells if they have succeeded.
bool steps_end_backward(const Scope *scope);
// A pass that creates a graph, as for a gradient penalty, is part of the forward pass of another.
bool steps_end_inner_backward(const Scope *scope);
bool steps_end_update(const Scope *scope);
void steps_note_success(Device *device);
// An optimizer's first step has other ops than its later ones, so it is not worth a program with both passes.
void steps_begin_update(const Scope *scope, bool is_first);
