// synchronization.h: launches what is pending and waits for it, for synchronize(), streams and events.
#pragma once

#include "graph/exec/marker.h"

// Launches everything that is pending, without waiting. Under a recorder, only a synchronization does.
MUST_USE Error *graph_flush(const Scope *scope, CutReason reason);
// Makes the cuts that were postponed, waits for the compiles that launches are queued behind, and raises a failure that
// has not been raised. An optimizer keeps part of its state on the host, so it must not run ahead of a step that has
// failed.
MUST_USE Error *graph_await_launches(const Scope *scope);
// Flushes, waits, and raises the errors that have not been raised yet.
MUST_USE Error *graph_synchronize(const Scope *scope);
// Also tells whether the device has finished everything. If so, raises the error of a transfer that failed.
MUST_USE Error *graph_query(const Scope *scope, bool *is_idle);

// Flushes, and sets *out to a marker that is reached after all work so far. The caller releases it.
MUST_USE Error *graph_record_marker(const Scope *scope, Marker **out);
// If it is reached, raises the error of a transfer before it that failed.
MUST_USE Error *graph_query_marker(const Marker *marker, bool *is_reached);
// Raises the errors of the work before it that have not been raised yet.
MUST_USE Error *graph_wait_for_marker(Marker *marker);
