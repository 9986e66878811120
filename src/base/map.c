#include "base/map.h"

#include "base/memory.h"

static size_t home_of(const Map *map, Fingerprint key) { return key.low & (map->capacity - 1); }

// The key's slot, or the free one where it belongs.
static MapSlot *find(const Map *map, Fingerprint key) {
  size_t at = home_of(map, key);
  while (map->slots[at].value && !fingerprint_equal(map->slots[at].key, key)) at = (at + 1) & (map->capacity - 1);
  return &map->slots[at];
}

static void grow(Map *map) {
  Map old = *map;
  map->capacity = old.capacity ? 2 * old.capacity : 32;
  map->slots = mem_zeroed(map->capacity * sizeof *map->slots);
  for (size_t i = 0; i < old.capacity; i++)
    if (old.slots[i].value) *find(map, old.slots[i].key) = old.slots[i];
  free(old.slots);
}

void *map_get(const Map *map, Fingerprint key) { return map->count ? find(map, key)->value : NULL; }

void map_put(Map *map, Fingerprint key, void *value) {
  if (2 * (map->count + 1) > map->capacity) grow(map);
  MapSlot *slot = find(map, key);
  if (!slot->value) map->count++;
  *slot = (MapSlot){key, value};
}

void map_remove(Map *map, Fingerprint key) {
  if (!map_get(map, key)) return;
  size_t mask = map->capacity - 1;
  size_t hole = (size_t)(find(map, key) - map->slots);
  // Entries that probed past the hole move back into it, which spares us tombstones.
  for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask) {
    if (((at - home_of(map, map->slots[at].key)) & mask) < ((at - hole) & mask)) continue;
    map->slots[hole] = map->slots[at];
    hole = at;
  }
  map->slots[hole].value = NULL;
  map->count--;
}

void map_destroy(Map *map, void (*release)(void *value)) {
  for (size_t i = 0; release && i < map->capacity; i++)
    if (map->slots[i].value) release(map->slots[i].value);
  free(map->slots);
  *map = (Map){0};
}
