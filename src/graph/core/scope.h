// scope.h: the settings under which a thread calls into the graph, and the reasons for which it may cut.
#pragma once

#include "hlo/builder.h"
#include "pjrt/options.h"

typedef struct Device Device;
typedef struct Recorder Recorder;

typedef enum { MODE_STRICT, MODE_DEBUG, MODE_FUSE } EagerMode;

// An op's place in a training step.
typedef enum {
  PASS_NONE,
  PASS_FORWARD,  // autograd tracks it. This is told in DeferAndFuse alone
  PASS_BACKWARD,
  PASS_RECOMPUTED,  // autograd tracks it within a backward pass, as for activation checkpointing
} Pass;

// What mode="reduce-overhead" makes of a compiled graph.
typedef enum {
  GRAPH_ALONE,        // it is a launch of its own
  GRAPH_BEGINS_STEP,  // a forward graph, which has a backward graph
  GRAPH_JOINS_STEP,   // any other; it shares the launch of a training step that has begun
} GraphRole;

// The shim fills one in for each call, from the `with` blocks that the thread is in.
typedef struct {
  Device *device;
  EagerMode mode;
  Precision precision;
  const CompileOptions *options;
  Recorder *recorder;     // the innermost, or NULL
  bool gathers;           // within a compiled graph, whose ops wait for its end to be cut together
  bool is_deterministic;  // which programs run must not depend on the compiler's speed
  bool is_spmd;           // every rank records the same ops, so collectives may be fused with them
  bool offloads;          // the thread's stream is pinned to the SparseCores
  int site;               // stands for the user's line in a recorder's nodes; see builder_swap_site
  const char *label;      // from label_within, or NULL
  Pass pass;
} Scope;

typedef enum {
  CUT_EACH_OP,
  CUT_DEBUG,
  CUT_TRANSFER,
  CUT_SCALAR,
  CUT_SYNCHRONIZE,
  CUT_BACKWARD,
  CUT_OPTIMIZER,
  CUT_REPEAT,
  CUT_TOO_MANY_OPS,
  CUT_TOO_MANY_BYTES,
  CUT_RECORDING,
  CUT_QUICK_START,
  CUT_AFTER_FAILURE,
  CUT_COLLECTIVE,
  CUT_SPMD,
  CUT_RESIZE,
  CUT_JOIN,
  CUT_LAYOUT,
} CutReason;
// The name by which torch.tpu.explain() shows it.
const char *cut_reason_name(CutReason reason);
