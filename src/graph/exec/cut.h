// cut.h: turns pending nodes into a queued launch. eager/cut_policy.h decides when.
//
// The results that something outside the cut still refers to become the program's outputs. The others are never stored,
// which is what fusion gains. An input that has been overwritten, and that nothing else refers to, is donated.
//
// A cut cannot fail, and never releases the lock. If there is no program for it, its nodes are launched one by one. The
// results of a node that has no program fail, and so does whatever reads them.
#pragma once

#include "graph/compile/orders.h"
#include "graph/exec/launch.h"

typedef struct CutScratch CutScratch;
CutScratch *cut_scratch_create(void);
void cut_scratch_destroy(CutScratch *scratch);

// Notes that the nodes from this sequence number on are one op on a list of tensors; see lists.h.
void cut_note_list_op(Device *device, int64_t first_sequence);

// Cuts the nodes whose sequence number is below the boundary.
void cut_before(int64_t boundary, const Scope *scope, CutReason reason);
// The same for a training step. Returns false if its program compiles in the background, and nodes are left pending.
bool cut_step(int64_t boundary, const Scope *scope, CutReason reason);
// Launches the nodes that a pending value needs, and returns a new reference to a value with its data.
//
// One rank may do this alone. So where every rank should have the same pending nodes, these stay, and the launch is an
// extra one. That is impossible if they have collectives: then every node is cut.
Value *cut_for(Value *value, const Scope *scope, CutReason reason);
// Queues a launch for each node of one that cannot run. Those that fail too, and any with collectives, fail for the
// cause. Without a cause, and while the size policy is paused, it queues one launch for all, with no padding.
void cut_again(const Launch *launch, Failure *cause);
// Fails the pending nodes that depend on a failed value.
void cut_failed_nodes(Device *device);
// Cuts nothing, but finds or starts the program that cutting every node would launch. Sets *out to NULL if there would
// be none. The caller releases it, and drops the nodes. If inputs must move first, the moves are all
// that it gets.
MUST_USE Error *cut_prepare(const Scope *scope, CutReason reason, Moves *moves, Program **out);
