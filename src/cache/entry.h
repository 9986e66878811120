// entry.h: the form in which tiers 2 and 3 hold a payload: a header that proves it whole and ours, then the bytes.
#pragma once

#include <stdbool.h>

#include "base/hash.h"
#include "base/text.h"

typedef enum {
  ENTRY_PROGRAM,     // a serialized executable
  ENTRY_ACCEPTANCE,  // nothing: libtpu compiled a program for a check target
} EntryKind;

typedef struct {
  EntryKind kind;
  Fingerprint key;
  Fingerprint compiler;  // of a program, which tier 3 files by it
} EntryId;

// Its file's name, in every tier.
typedef struct {
  char text[48];
} EntryName;
EntryName entry_name(EntryId id);
// True for what entry_name gives, followed by exactly `suffix`.
bool entry_name_matches(const char *name, const char *suffix);

// Write an entry with entry_begin, then append the payload, then call entry_seal.
void entry_begin(Text *entry);
void entry_seal(Text *entry, EntryId id);

// NULL unless the bytes are an undamaged entry of this format version, for this id.
const char *entry_payload(const Text *entry, EntryId id, size_t *count);
