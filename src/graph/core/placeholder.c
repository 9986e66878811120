#include "graph/core/placeholder.h"

Value *recorder_new_placeholder(Recorder *recorder, Geometry *geometry) {
  Value *value = value_create(recorder->device, padded_shape_of_view(&geometry->view, NULL, NULL), NULL);
  value->recorder = recorder->id;
  VECTOR_PUSH(recorder->placeholders, value);
  VECTOR_PUSH(recorder->geometries, geometry);
  return value;
}

void recorder_borrow(Recorder *recorder, Storage *storage) {
  VECTOR_PUSH(recorder->borrowed, (Borrowed){storage, storage->value, storage->geometry, storage->is_counted});
  storage->other_owners++;
  storage->is_counted = false;
  storage->recorder = recorder->id;
  storage->value = value_retain(recorder_new_placeholder(recorder, geometry_retain(storage->geometry)));
  geometry_retain(storage->geometry);
}

void recorder_give_back(Recorder *recorder) {
  for (int i = 0; i < recorder->borrowed.count; i++) {
    const Borrowed *borrowed = &recorder->borrowed.items[i];
    storage_set(borrowed->storage, borrowed->value, borrowed->geometry);
    borrowed->storage->is_counted = borrowed->is_counted;
    borrowed->storage->recorder = 0;
  }
}
