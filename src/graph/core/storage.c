#include "graph/core/storage.h"

#include "graph/core/memory.h"

// No processor maps these addresses, so a stray dereference faults at once.
#define FIRST_ADDRESS ((uintptr_t)1 << 61)
#define ADDRESS_LIMIT ((uintptr_t)3 << 61)
enum { ADDRESS_ALIGNMENT = 512 };

// The storages form a ring, ordered by address, which starts at an empty one that stands for no tensor.
void storages_init(Device *device) {
  Storage *start = device->storages = device->storage_cursor = mem_zeroed(sizeof *start);
  start->address = device->next_address = FIRST_ADDRESS;
  start->lower = start->higher = start;
}

void storages_destroy(Device *device) {
  storages_free_destroyed(device);
  for (Storage *storage; (storage = storages_next(device, NULL));) storage_free(storage);
  free(device->storages);
}

static uintptr_t reserved_for(int64_t bytes) { return ((uintptr_t)bytes / ADDRESS_ALIGNMENT + 1) * ADDRESS_ALIGNMENT; }

// The search for a gap resumes where it last ended, so it is nearly always one step long.
static void assign_address(Device *device, Storage *storage) {
  uintptr_t needed = reserved_for(storage->bytes), address = device->next_address;
  Storage *below = device->storage_cursor;
  while (address + needed > (below->higher == device->storages ? ADDRESS_LIMIT : below->higher->address)) {
    below = below->higher;
    address = below->address + reserved_for(below->bytes);
  }
  storage->address = address;
  device->next_address = address + needed;
  storage->lower = below;
  storage->higher = below->higher;
  device->storage_cursor = storage->lower->higher = storage->higher->lower = storage;
}

static Storage *allocate(Device *device, int64_t bytes, Value *value, Geometry *geometry, int64_t recorder) {
  Storage *storage = recycler_take(&device->recycler, sizeof *storage);
  *storage = (Storage){bytes, value, geometry, recorder, device};
  assign_address(device, storage);
  return storage;
}

Storage *storage_create_holding(Value *value, Geometry *geometry, int64_t recorder) {
  return allocate(value->device, geometry->bytes, value, geometry, recorder);
}

Storage *storage_create_unwritten(const Scope *scope, int64_t bytes) {
  Storage *storage = allocate(scope->device, bytes, NULL, NULL, recorder_id(scope->recorder));
  storage->is_counted = bytes > 0 && !scope->recorder;
  if (storage->is_counted) memory_add(scope->device, bytes, bytes);
  return storage;
}

void storage_set(Storage *storage, Value *value, Geometry *geometry) {
  if (storage->is_counted) memory_remove(storage->device, storage->bytes, storage->bytes);
  storage->is_counted = false;
  if (storage->value && value && storage->value != value)
    storage->value->overwritten_at = storage->device->next_sequence;
  if (storage->is_parameter && value && !value->order.is_parameter) {
    OrderHistory earlier = storage->value ? storage->value->order : (OrderHistory){0};
    value->order = (OrderHistory){true, earlier.is_pinned || value->order.is_pinned, earlier.moves};
  }
  value_release(storage->value);
  geometry_release(storage->geometry);
  storage->value = value;
  storage->geometry = geometry;
}

void storage_free(Storage *storage) {
  if (storage->other_owners--) return;
  Device *device = storage->device;
  storage_set(storage, NULL, NULL);
  if (device->storage_cursor == storage) device->storage_cursor = storage->lower;
  storage->lower->higher = storage->higher;
  storage->higher->lower = storage->lower;
  recycler_give(&device->recycler, storage, sizeof *storage);
}

void storage_free_later(Storage *storage) {
  _Atomic(Storage *) *destroyed = &storage->device->destroyed_storages;
  storage->next_destroyed = atomic_load(destroyed);
  while (!atomic_compare_exchange_weak(destroyed, &storage->next_destroyed, storage)) continue;
}

void storages_free_destroyed(Device *device) {
  if (!atomic_load_explicit(&device->destroyed_storages, memory_order_relaxed)) return;
  for (Storage *storage = atomic_exchange(&device->destroyed_storages, NULL), *next; storage; storage = next) {
    next = storage->next_destroyed;
    storage_free(storage);
  }
}

Storage *storages_next(const Device *device, const Storage *storage) {
  Storage *next = (storage ? storage : device->storages)->higher;
  return next == device->storages ? NULL : next;
}

Storage *storages_find(const Device *device, uintptr_t address) {
  Storage *found = device->storages->lower;
  while (found != device->storages && found->address > address) found = found->lower;
  return found == device->storages || address - found->address > (uintptr_t)found->bytes ? NULL : found;
}

bool tensor_is_whole_value(const Tensor *tensor) {
  const Storage *storage = tensor->storage;
  return storage->value && !tensor->view.is_conj && !tensor->view.is_neg &&
         view_same_elements(&tensor->view, &storage->geometry->view);
}

bool tensor_covers_storage(const Tensor *tensor) {
  const View *view = &tensor->view;
  return view->offset == 0 && view_numel(view) * dtype_size(view->dtype) == tensor->storage->bytes &&
         view_is_dense(view);
}

Error *tensor_check_bounds(const Tensor *tensor) {
  const View *view = &tensor->view;
  if (view->rank > MAX_RANK)
    return error_create(ERR_RUNTIME, "tensors on the tpu device have at most %d dimensions, but this one has %d",
                        MAX_RANK, view->rank);
  for (int d = 0; d < view->rank; d++)
    if (view->strides[d] < 0) return error_create(ERR_RUNTIME, "negative strides are not supported; use torch.flip");
  int64_t needed = view_span(view) * dtype_size(view->dtype);
  if (needed <= tensor->storage->bytes) return NULL;
  return error_create(ERR_RUNTIME,
                      "the tensor needs %lld bytes but its storage has %lld; resize the storage before use",
                      (long long)needed, (long long)tensor->storage->bytes);
}
