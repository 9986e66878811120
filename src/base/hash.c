#include "base/hash.h"

#include <string.h>

void hash_bytes(Fingerprint *hash, const void *bytes, size_t count) {
  const char *cursor = bytes;
  uint64_t word;
  hash_word(hash, count);
  for (; count >= sizeof word; count -= sizeof word, cursor += sizeof word) {
    memcpy(&word, cursor, sizeof word);
    hash_word(hash, word);
  }
  if (!count) return;
  word = 0;
  memcpy(&word, cursor, count);
  hash_word(hash, word);
}

void hash_string(Fingerprint *hash, const char *string) { hash_bytes(hash, string, strlen(string)); }
