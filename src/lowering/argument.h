// argument.h: a plan's own copy of the call's arguments, with a note of how the lowering read each one, and the state
// of one run of a lowering. Only the files of this folder use it.
#pragma once

#include "lowering/plan.h"

typedef enum {
  USED_AS_VALUE = 1 << 0,       // a tensor's data, or a plain integer
  USED_AS_SIZE = 1 << 1,        // a tensor's shape, or an integer that may vary
  USED_AS_CONTIGUOUS = 1 << 2,  // a tensor that was asked whether it is contiguous, and is
  USED_AS_COUNTS = 1 << 3,      // integers that each vary by themselves, as offsets do
  USED_AS_VARYING = 1 << 4,     // a size that is known to vary
} Usage;

typedef struct Argument {
  ArgKind kind;
  int count, index;
  DType dtype;
  const int64_t *ints;
  const char *string;
  struct Argument *items;
  DType number_dtype;

  View view, base;
  Fingerprint base_hash;
  bool is_written;
  Chain chain;

  unsigned usage;
  int input, first_slot;
} Argument;

typedef struct {
  Val result;
  int64_t strides[MAX_RANK];
} ResultLayout;

typedef struct {
  int target;
  Val value;
} SideEffect;

struct Args {
  Builder *b;
  Plan *plan;
  bool is_planning;  // the first run, which has no inputs or slots yet
  Invocation with;
  VECTOR(ResultLayout) layouts;
  VECTOR(SideEffect) effects;
};

// An argument of kind ARG_NONE if the index is past the last.
Argument *args_at(const Args *args, int index);
Val lower_formula(Builder *b, Args *args);
// The strides that TensorIterator would give a result of these sizes.
void pointwise_strides(const Plan *plan, int rank, const int64_t *sizes, int64_t *strides);
