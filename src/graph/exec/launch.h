// launch.h: one run of a program, with its inputs and outputs. runner.h says when it starts.
//
//        cut             its program has compiled, and              the device
//   ------------> waiting ---------------------------> in flight --------------> destroyed
//                  |  ^     its inputs have buffers                  is done
//    it cannot run |  |
//                  +--' It has several ops: each gets a launch of its own, in its place in the queue.
//                  |
//                  '---> It has one op: its outputs fail.
//
// The outputs get their buffers as it goes in flight, since the plugin hands those out before they are computed.
#pragma once

#include "graph/compile/program.h"
#include "graph/exec/marker.h"

// A marker takes its place in the queue as a launch that has no program.
typedef struct Launch {
  Device *device;
  int64_t number, transfers_before;
  Program *program;
  Marker *marker;
  int input_count, node_count;
  bool donates_download;   // an input that it overwrites is still being downloaded
  bool reads_statuses;     // for a marker: it awaits the status words too
  bool has_changed_input;  // an input has been computed by another program than expected, and in another shape
  int64_t added_bytes;     // its outputs, less the inputs whose place they take
  int64_t thread;          // that hears of a failed check
  // The nodes are kept until it starts, so that they can be cut again if it cannot.
  Node **nodes;
  Failure *cause;  // why its node runs alone, or NULL
  Value **inputs, **outputs;
  bool *donated;
  DeviceBuffer **arguments, **results;
  uint32_t *words;
  CollectiveLaunch *collective;  // if its program has collectives
  SpanId span;
  Completion *completion;
  struct Launch *next;
} Launch;

// Takes the nodes, which are those of the subgraph or none.
MUST_USE Error *launch_create(Device *device, const BoundProgram *bound, const Subgraph *subgraph,
                              const NodeVector *nodes, Value *const *outputs, Launch **out);
void launch_destroy(Launch *launch);

Failure *launch_failed_input(const Launch *launch);
// Whether a failure before it has made its program the wrong one for its inputs.
bool launch_is_outdated(const Launch *launch);
// Whether its program keeps the thread that launches it for long. The CPU plugin runs some programs on that thread,
// and a GPU's starts each kernel from there.
bool launch_is_slow_to_start(const Launch *launch);
// Whether a download is waiting for one of its outputs.
bool launch_feeds_download(const Launch *launch);
// Raises if the device cannot hold its outputs. As a last resort it gives up the values that they replace.
MUST_USE Error *launch_make_room(const Launch *launch);
// Releases the lock meanwhile.
MUST_USE Error *launch_execute(Launch *launch);

// One of these three ends its hold on its values and its nodes.

void launch_deliver(Launch *launch);
void launch_fail(Launch *launch, Failure *failure);
// For when its nodes have been revived.
void launch_let_go(Launch *launch);
