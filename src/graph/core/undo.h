// undo.h: lets a write to a storage be taken back, so that a step that fails costs no weights.
//
// `w.sub_(grad)` gives w a pending value, and an Undo on that value keeps the old one. If the new value is launched,
// the Undo is dropped. If it fails, and once that has been raised, the storage goes back to the old value.
#pragma once

#include "graph/core/storage.h"

// As storage_set, for a write that can be taken back.
void storage_overwrite(Storage *storage, Value *value, Geometry *geometry);
// For a storage whose value has failed: gives it its last good value, and sets *writer to the thread that made the
// latest write. Returns false if it has had no good value, or a program has taken that one's buffer.
bool storage_restore(Storage *storage, int64_t *writer);

// Whether only storages and pending nodes refer to the value, so that another can take its place.
bool value_can_be_replaced(const Value *value);
// Puts an equal value, which is queued, in its place. If that fails, the storages get the old one back.
void value_replace(Value *old, Value *equal);

// The bytes that forgetting the value's Undos would free.
int64_t undo_kept_bytes(const Value *value);
// Forgets those that keep such bytes.
void undo_free_kept_bytes(Value *value);
