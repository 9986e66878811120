// recorder.h: a private recorder, as the layers below capture/ see it.
//
// While a recorder is the scope's, new nodes belong to it and are never cut. Recorders nest, and one may read the
// values of those around it. capture/capture.h makes one, and turns its nodes into a recording.
#pragma once

#include "base/map.h"
#include "base/memory.h"
#include "graph/core/scope.h"
#include "view/view.h"

typedef VECTOR(struct Value *) ValueVector;

// A storage from outside, which holds a placeholder for the length of a capture, and what it held before.
typedef struct {
  struct Storage *storage;
  struct Value *value;
  Geometry *geometry;
  bool is_counted;
} Borrowed;

struct Recorder {
  Device *device;
  int64_t id;
  Recorder *parent;
  bool takes_literals;            // the numbers of new ops are constants of the program
  ValueVector placeholders;       // which stand for the function's arguments
  VECTOR(Geometry *) geometries;  // one for each placeholder
  ValueVector kept;               // what the recording must compute, though nothing uses it
  Map rehearsed;                  // see capture/rehearsal.h
  // A graph's capture takes each storage from outside that an op touches as an argument; see capture/replay.h.
  Recorder *borrower;         // the recorder of that capture, which may be this one, or NULL
  VECTOR(Borrowed) borrowed;  // of that recorder: one for each placeholder
};

// The nodes, values and storages that belong to no recorder have the id 0.
static inline int64_t recorder_id(const Recorder *recorder) { return recorder ? recorder->id : 0; }

// Whether what has that id may be read under the recorder.
static inline bool recorder_sees(const Recorder *recorder, int64_t id) {
  while (recorder && recorder->id != id) recorder = recorder->parent;
  return recorder || id == 0;
}
