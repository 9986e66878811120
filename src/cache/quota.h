// quota.h: keeping tier 2's directory under its size limit, by deleting the entries that were used longest ago.
//
// The processes keep a running total in a shared file, so that the directory is listed only when it seems full. The
// total errs on the high side, as after entries are deleted by hand, and each listing corrects it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define UNFINISHED_SUFFIX ".partial"

// Makes room for a file and counts it. False if it could never fit. Callers take turns, and write the file within
// theirs.
bool quota_reserve(int directory, int total_file, int64_t max_bytes, int64_t file_bytes);
