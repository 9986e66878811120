// subgraph.h: a set of nodes in flat form, from which a program is keyed and lowered. Needs the graph's lock.
#pragma once

#include "base/timeline.h"
#include "graph/value.h"
#include "ops/block.h"

typedef VECTOR(Node *) NodeVector;
typedef VECTOR(Value *) ValueVector;

// Also frees the vector.
void values_release(ValueVector *values);

// It owns none of what it points to.
typedef struct {
  Block block;
  ValueVector inputs;
  VECTOR(bool) donated;
  int64_t mark;
  Fingerprint structure;
} Subgraph;

// Appends the nodes of the recorder (0: the public ones) that the values need, and sorts them oldest first.
void nodes_needed_for(int count, Value *const *values, int64_t recorder, NodeVector *nodes);

// Starts again from nodes that are ordered oldest first. The first inputs are the given ones, used or not. Afterwards
// each input and result has its uses counted.
void subgraph_fill(Subgraph *subgraph, int input_count, Value *const *inputs, const NodeVector *nodes);
// A value that it does not know yet becomes an input.
int subgraph_operand_for(Subgraph *subgraph, Value *value);
void subgraph_add_output(Subgraph *subgraph, Value *value);
// Once the outputs are known: computes the structure, and donates each input that nothing else refers to and that was
// overwritten after the node with the given sequence number had been made.
void subgraph_seal(Subgraph *subgraph, int64_t donates_after);
void subgraph_destroy(Subgraph *subgraph);

// The integers on which a program's symbols stand: each padded factor of each input, and then each plan's slots.
typedef VECTOR(int64_t) IntVector;
void subgraph_symbols(const Subgraph *subgraph, IntVector *symbols);

// The first plan that stands for a compiled graph, or NULL.
const struct Composite *subgraph_compiled_graph(const Subgraph *subgraph);

// A line for each op, input and setting.
char *subgraph_describe(const Subgraph *subgraph);
// The first few ops' names.
char *subgraph_summarize(const Subgraph *subgraph);
// Each name once, those within a compiled graph included.
char *subgraph_distinct_ops(const Subgraph *subgraph);
// For the launch or the compile of its program. 0 unless a profile is being taken.
SpanId subgraph_open_span(const Subgraph *subgraph, SpanKind kind, int64_t program);
