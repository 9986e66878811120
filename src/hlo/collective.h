// collective.h: the four collectives from which all others are made. Their operands must be unpadded.
//
// A target that calls the host gets a foreign call in place of each, which carries only the collective's place in the
// program's list. Those calls are chained, so that they run in the list's order whether or not their results are used.
#pragma once

#include "hlo/builder.h"

#define HOST_COLLECTIVE_NAME "systolic_collective"

// All but the first gather or split along dimension 0.
typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL } CollectiveKind;
typedef enum { REDUCE_SUM, REDUCE_PRODUCT, REDUCE_MIN, REDUCE_MAX, REDUCE_AND, REDUCE_OR, REDUCE_XOR } ReduceKind;

// XLA wants a group together with its siblings. Devices are named by their places in the client's list.
typedef struct {
  int size, device_count;
  const int64_t *devices;  // group after group, each in the order of its ranks; NULL if size does not divide the count
} ReplicaGroups;

typedef struct Collective {
  CollectiveKind kind;
  ReduceKind reduction;
  int source;  // which of the launch's numbers names the group
  const char *description;
  // v_collective fills these in.
  DType dtype;
  int64_t input_count, output_count;
} Collective;

// Lists one that the caller has emitted, such as a kernel that communicates. Only one that the host runs needs a kind.
void builder_add_collective(Builder *b, Collective collective, int device_count);

Val v_combine_by(Builder *b, ReduceKind reduction, Val x, Val y);
// Its reduction must not be bitwise.
Val v_collective(Builder *b, Collective collective, ReplicaGroups groups, Val x);
