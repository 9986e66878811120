// placeholder.h: the values without data that stand for a recorder's arguments.
#pragma once

#include "graph/core/storage.h"

// Takes the geometry. The recorder owns the reference to the value.
Value *recorder_new_placeholder(Recorder *recorder, Geometry *geometry);
// The storage must have a geometry, and belong to no recorder.
void recorder_borrow(Recorder *recorder, Storage *storage);
// Gives each borrowed storage what it held before. The recorder is still one of its owners.
void recorder_give_back(Recorder *recorder);
