// hash.h: 128-bit fingerprints, the same in every process.
//
// Equal fingerprints are taken to mean equal input, so they are wide enough that a collision never happens by chance.
// They are no defence against input that is built to collide. All zeros is the fingerprint of nothing.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  uint64_t low, high;
} Fingerprint;

// A bijection in which every input bit reaches every output bit: SplitMix64's finalizer.
static inline uint64_t hash_scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

// One Feistel round: for any word a bijection of the state, so that no word can erase what came before it.
static inline void hash_word(Fingerprint *hash, uint64_t word) {
  uint64_t mixed = hash->high + hash_scramble(hash->low ^ (word + 0x9e3779b97f4a7c15U));
  hash->high = hash->low + word;
  hash->low = mixed;
}

static inline void hash_int(Fingerprint *hash, int64_t value) { hash_word(hash, (uint64_t)value); }

static inline void hash_ints(Fingerprint *hash, const int64_t *values, int count) {
  for (int i = 0; i < count; i++) hash_int(hash, values[i]);
}

static inline void hash_fingerprint(Fingerprint *hash, Fingerprint other) {
  hash_word(hash, other.low);
  hash_word(hash, other.high);
}

static inline bool fingerprint_equal(Fingerprint x, Fingerprint y) { return x.low == y.low && x.high == y.high; }

// These include the length, so that neighbouring fields cannot run together.
void hash_bytes(Fingerprint *hash, const void *bytes, size_t count);
void hash_string(Fingerprint *hash, const char *string);
