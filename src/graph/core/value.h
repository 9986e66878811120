// value.h: values, and the nodes that compute them.
//
// A value is the content of a tensor at one moment, and never changes. A node is an op that has been recorded and has
// not run. `x.add_(1)` makes a node that reads x's value, and gives x's storage that node's result as its new value.
//
//               cut                launch
//   pending ----------> queued ------------> computed
//   (node)  <---------- (shape)              (shape, buffer)
//      |     cut again     |
//      '-------------------+---------------> failed
//                                            (failure)
//
// A value is cut again, op by op, if its program cannot run. It fails if its own op does, or one of its inputs. An
// upload's value starts out queued, and a placeholder's has a shape and stays as it is.
//
// Storages and nodes refer to values, and a value keeps its node alive. A node that nothing needs vanishes without
// running, unless it has collectives.
#pragma once

#include "graph/core/failure.h"
#include "graph/core/recorder.h"
#include "pjrt/runtime.h"

typedef struct Node Node;
typedef struct Undo Undo;

// What decides whether a value may be moved into another order of dimensions; see compile/orders.h.
typedef struct {
  bool is_parameter;  // of a module. Such a value passes all but its launches on to its storage's next one
  bool is_pinned;     // it stays in the order that it has
  uint8_t moves;      // of it and the values before it
  uint8_t launches;   // that have read it, up to a limit
} OrderHistory;

typedef struct Value {
  Device *device;
  // References decide what a program returns and what it may overwrite. Holds, which queued launches and transfers
  // take, only keep the value alive. Were they counted, programs would depend on the compiler's speed.
  int references, holds;
  Node *node;
  int result;     // its place among the node's results
  int downloads;  // unfinished ones, each of which has a hold
  PaddedShape *shape;
  DeviceBuffer *buffer;
  struct Value *earlier, *later;  // among those with a buffer
  Failure *failure;
  Undo *undos;       // newest first
  int64_t recorder;  // see recorder_id
  // When a storage gives it up for a newer value, it is worth donating. This is the next node's sequence then, or 0.
  int64_t overwritten_at;
  Origin origin;
  OrderHistory order;
  bool is_donated;   // a program has taken its buffer
  bool is_budgeted;  // the size policy counts its padding

  // The cut in progress keeps these, which are valid while the mark is that cut's.
  int64_t mark;
  int index, uses;
} Value;

struct Node {
  Plan *plan;
  Device *device;
  int64_t sequence, recorder, mark;
  int live_results, site;
  const char *label;
  const CompileOptions *options;  // in force when it was recorded
  int64_t thread;                 // that recorded it, if its plan has checks
  Node *older, *newer;            // among the pending nodes
  Value **inputs;
  Value **results;  // not owned; NULL once dead
  Number *numbers;
};

// What a storage held before a write, kept until the written value has been launched; see undo.h.
//
// An Undo belongs to the new value. While that is pending or has failed, it refers to the old value, which is therefore
// computed no later than the new one, and donated to no program but the new one's. While the new value is queued it
// only holds the old one, since what later programs donate must not depend on the compiler's speed.
struct Undo {
  uintptr_t storage;  // its address, since the storage may be freed first
  int64_t order, thread;
  Value *value;
  Geometry *geometry;
  bool is_reference;
  Undo *next;
};

// Takes the shape, and the buffer if there is one.
Value *value_create(Device *device, PaddedShape *shape, DeviceBuffer *buffer);
Value *value_retain(Value *value);
void value_release(Value *value);
// Releases each, and frees the vector.
void values_release(ValueVector *values);
void value_unhold(Value *value);
// Takes the shape. The value must have no buffer.
void value_set_shape(Value *value, PaddedShape *shape);
// Takes both, which must hold the same data as the old ones.
void value_replace_buffer(Value *value, PaddedShape *shape, DeviceBuffer *buffer);
void value_set_buffer(Value *value, DeviceBuffer *buffer);
void values_drop_all_buffers(Device *device);
// Also keeps the values that it replaced from being donated.
void value_fail(Value *value, Failure *failure);
// Raises if the value has failed, and that has been raised before.
MUST_USE Error *value_check_not_lost(const Value *value);
static inline bool value_is_launched(const Value *value) { return value->buffer || value->failure; }
// Of its sizes and dtype. The caller releases it.
Geometry *value_row_major_geometry(const Value *value);
void value_forget_undos(Value *value);
// Takes a list of them.
void undos_free(Device *device, Undo *first);

// Retains the plan and the inputs. The caller owns one reference to each result that is a tensor, and there is one.
Node *node_create(Plan *plan, Value *const *inputs, const Number *numbers, const Scope *scope);
// Keeps a pending node from vanishing when its results die.
static inline void node_make_required(Node *node) { node->live_results++; }
// Lets a node with collectives vanish after all, when its results die. One of them must be alive.
void node_make_optional(Node *node);
// For a node that will never run: detaches its results and frees it.
void node_retire(Node *node);
// For a node whose launch has been queued, oldest first. From now on it holds its results, and the launch its inputs.
void node_queue(Node *node);
// Makes a queued node pending again, oldest first. The caller must refer to the outputs of its launch.
void node_revive(Node *node);
void node_free_queued(Node *node);
// These two act on each of its results.
void node_fail(const Node *node, Failure *failure);
void node_forget_undos(const Node *node);
