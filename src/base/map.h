// map.h: a hash table from fingerprints to pointers, which it does not own. All zeros is empty. Not thread-safe.
#pragma once

#include "base/hash.h"

typedef struct {
  Fingerprint key;
  void *value;  // NULL in a free slot
} MapSlot;

typedef struct {
  MapSlot *slots;
  size_t capacity;  // zero or a power of two
  size_t count;
} Map;

// NULL if the key is absent.
void *map_get(const Map *map, Fingerprint key);
// Replaces any value that the key has. The value is not NULL.
void map_put(Map *map, Fingerprint key, void *value);
void map_remove(Map *map, Fingerprint key);
// Empties the map and frees its table, first passing each value to release unless that is NULL.
void map_destroy(Map *map, void (*release)(void *value));
