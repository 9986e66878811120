// subgraph.h: some nodes, flattened into the arrays from which a program is looked up and lowered.
//
// For `y = (a + b).relu()` it has two plans, the inputs a and b, and one output. Its structure is a hash of those plans
// and their wiring that covers no size, so the same two ops on other tensors have the same structure.
#pragma once

#include "graph/core/value.h"
#include "lowering/block.h"

typedef VECTOR(Node *) NodeVector;

// How far its program may choose the order of dimensions; see hlo/layout.h.
typedef enum {
  ORDERS_AS_WRITTEN,
  ORDERS_WITHIN,  // Its outputs are row-major, or in the order that is given.
  ORDERS_OF_OUTPUTS,
} OrderFreedom;

// It starts as all zeros, and owns none of the plans and values that it points to.
typedef struct {
  Block block;
  ValueVector inputs;
  VECTOR(bool) donated;
  OrderFreedom orders;
  const int64_t *output_order;  // for a copy of its one input, or NULL
  const Tiling *output_tiling;  // likewise
  int64_t mark;
  Fingerprint structure;
  int device_count;  // its block's, once it is sealed
} Subgraph;

// Appends the nodes with that recorder id that the values need, and sorts them oldest first.
void nodes_needed_for(Device *device, int count, Value *const *values, int64_t recorder, NodeVector *nodes);

// Starts again from nodes that are ordered oldest first. The first inputs are the given ones, used or not. Afterwards
// each input and result has its uses counted.
void subgraph_fill(Device *device, Subgraph *subgraph, int input_count, Value *const *inputs, const NodeVector *nodes);
// A value that it does not know yet becomes an input.
int subgraph_operand_for(Subgraph *subgraph, Value *value);
void subgraph_add_output(Subgraph *subgraph, Value *value);
// Once the outputs are known: computes the structure, and donates each input that nothing else refers to and that was
// overwritten after the node with the given sequence number had been made.
void subgraph_seal(Subgraph *subgraph, int64_t donates_after);
void subgraph_destroy(Subgraph *subgraph);

// Lists the sizes that a program may take at run time: each padded factor of each input, and then each plan's slots.
typedef VECTOR(int64_t) IntVector;
void subgraph_symbols(const Subgraph *subgraph, IntVector *symbols);

// The first plan that stands for a compiled graph, or NULL.
const struct Composite *subgraph_compiled_graph(const Subgraph *subgraph);
