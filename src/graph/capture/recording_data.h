// recording_data.h: what a recording holds. Only the files of this folder use it.
#pragma once

#include "graph/core/subgraph.h"

typedef struct {
  Geometry *geometry;
  DimSet varying;
  bool is_used, is_changed;
  bool changes_to_bytes;  // it holds bools, but its new value is uint8; see tensor_has_any_bytes
} Parameter;

typedef struct {
  Geometry *geometry;
  bool is_dropped;  // calls leave it out, so no program computes it
} RecordedResult;

// It owns a reference to all that it points to.
typedef struct Recording {
  Device *device;
  // At most one plan, a composite one. The inputs are the parameters, then the captures. The outputs are the results,
  // then the new value of each parameter that is changed.
  Block block;
  VECTOR(Parameter) parameters;
  ValueVector captures;
  VECTOR(RecordedResult) results;
  bool pads;  // some dimension is expected to vary
  GraphRole role;
} Recording;

// Appends the recording's captures, retained.
MUST_USE Error *recording_add_captures(const Scope *scope, const Recording *recording, ValueVector *values);
