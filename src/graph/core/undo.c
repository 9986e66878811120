#include "graph/core/undo.h"

// The newest write of the value to the storage that came before the given one. Two values may have taken each other's
// place, so a walk that ignored the order might never end.
static const Undo *find(const Value *value, const Storage *storage, int64_t before) {
  const Undo *undo = value->undos;
  while (undo && (undo->storage != storage->address || undo->order >= before)) undo = undo->next;
  return undo;
}

static bool is_launched_after(const Value *old, const Value *value) {
  return old->node && (!value->node || old->node->sequence >= value->node->sequence);
}

static void add_undo(Value *value, Undo old) {
  Undo *undo = recycler_take(&value->device->recycler, sizeof *undo);
  *undo = old;
  geometry_retain(old.geometry);
  undo->is_reference = value->node || value->failure;
  ++*(undo->is_reference ? &old.value->references : &old.value->holds);
  undo->next = value->undos;
  value->undos = undo;
}

static void remember(const Storage *storage, Value *value) {
  Device *device = storage->device;
  if (value->buffer || storage->recorder) return;
  Undo old = {.order = INT64_MAX, .value = storage->value, .geometry = storage->geometry};
  // Nothing will compute an old value that comes after the new one, so the one before it stands in.
  while (old.value && is_launched_after(old.value, value)) {
    const Undo *earlier = find(old.value, storage, old.order);
    old = earlier ? *earlier : (Undo){0};
  }
  if (!old.value || old.value == value) return;
  old.storage = storage->address;
  old.order = ++device->undo_count;
  old.thread = device_current_thread(device);
  add_undo(value, old);
}

void storage_overwrite(Storage *storage, Value *value, Geometry *geometry) {
  if (storage->value) remember(storage, value);
  storage_set(storage, value, geometry);
}

bool storage_restore(Storage *storage, int64_t *writer) {
  const Undo *undo = find(storage->value, storage, INT64_MAX), *last = undo;
  while (undo && undo->value->failure) undo = find(undo->value, storage, undo->order);
  if (!undo || undo->value->is_donated) return false;
  *writer = last->thread;
  undo->value->overwritten_at = 0;
  storage_set(storage, value_retain(undo->value), geometry_retain(undo->geometry));
  return true;
}

// Without an equal value this only counts.
static int redirect_references(Value *old, Value *equal) {
  Device *device = old->device;
  int count = 0;
  for (Node *node = device->oldest_node; node; node = node->newer) {
    for (Value **input = node->inputs; input < node->inputs + node->plan->input_count; input++) {
      if (*input != old) continue;
      count++;
      if (equal) *input = value_retain(equal);
    }
    for (int i = 0; i < node->plan->result_count; i++) {
      for (Undo *undo = node->results[i] ? node->results[i]->undos : NULL; undo; undo = undo->next) {
        if (undo->value != old) continue;
        count++;
        if (!equal) continue;
        add_undo(equal, (Undo){undo->storage, undo->order - 1, undo->thread, old, undo->geometry});
        undo->value = value_retain(equal);
      }
    }
  }
  if (equal) old->references -= count;
  for (Storage *storage = storages_next(device, NULL); storage; storage = storages_next(device, storage)) {
    if (storage->value != old) continue;
    count++;
    if (equal) storage_overwrite(storage, value_retain(equal), geometry_retain(storage->geometry));
  }
  return count;
}

bool value_can_be_replaced(const Value *value) {
  return redirect_references((Value *)value, NULL) == value->references;
}

void value_replace(Value *old, Value *equal) {
  equal->overwritten_at = old->overwritten_at;
  redirect_references(value_retain(old), equal);
  value_release(old);
}

static bool keeps_bytes(const Undo *undo) {
  return undo->value->buffer && undo->value->references + undo->value->holds == 1;
}

int64_t undo_kept_bytes(const Value *value) {
  int64_t bytes = 0;
  for (const Undo *undo = value->undos; undo; undo = undo->next)
    if (keeps_bytes(undo)) bytes += undo->value->shape->bytes;
  return bytes;
}

void undo_free_kept_bytes(Value *value) {
  for (Undo **link = &value->undos, *undo; (undo = *link);) {
    if (!keeps_bytes(undo)) {
      link = &undo->next;
      continue;
    }
    *link = undo->next;
    undo->next = NULL;
    undos_free(value->device, undo);
  }
}
