// replay.h: captures what a stretch of a program does to its tensors, and does that again, as a CUDA graph does.
//
// Unlike a recording, such a graph has no arguments. It is tied to storages. While it is captured, each storage from
// outside that an op touches holds a placeholder, so nothing runs and nothing changes. A replay calls the recording on
// those storages, and gives its results to the storages that were made during the capture and have outlived it. The
// graph keeps both kinds alive. These functions take the device's lock.
#pragma once

#include "graph/capture/recording.h"

typedef struct CapturedGraph CapturedGraph;

// The ops to capture must have this recorder in their scope. One of the next two functions destroys it.
Recorder *capture_begin(Device *device);
// The scope's recorder is the capture's. The tensors that the capture made read as zeros until the first replay.
MUST_USE Error *capture_end(const Scope *scope, CapturedGraph **out);
void capture_abandon(Recorder *recorder);

void captured_graph_destroy(CapturedGraph *graph);
const Recording *captured_graph_recording(const CapturedGraph *graph);
// Waits for the compile of the program that a replay would launch.
MUST_USE Error *captured_graph_compile(const Scope *scope, CapturedGraph *graph);
// The scope must have no recorder.
MUST_USE Error *captured_graph_replay(const Scope *scope, CapturedGraph *graph, KeySource keys);
