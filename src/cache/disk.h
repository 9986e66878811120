// disk.h: tier 2, a directory of entries that the host's processes share.
//
// No trouble with it is an error: the caller compiles instead, and the user gets one warning. Thread-safe, apart from
// opening and closing. While it is off, reads miss and writes do nothing.
#pragma once

#include <stdatomic.h>

#include "cache/entry.h"

// Leaves the tier off if the directory cannot be made, or if another user could plant native code in it.
void disk_open(const char *path, int64_t max_bytes);
void disk_close(void);
bool disk_is_on(void);

// Whether there is such a file, whole or not.
bool disk_has(EntryId id);
// Appends the file's bytes, which the caller must verify, and marks it as recently used. False if there is none.
bool disk_read(EntryId id, Text *entry);
// Readers see all of the entry or none. False if it was not stored.
bool disk_write(EntryId id, const Text *entry);

// Waits while another process is working on the entry, or until *interrupted is set, and then makes others wait.
void disk_claim(EntryId id, const atomic_bool *interrupted);
void disk_unclaim(EntryId id);

// Takes the error, and prints it if it is the tier's first. NULL does nothing.
void disk_warn(Error *trouble);
