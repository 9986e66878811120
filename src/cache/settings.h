// settings.h: where compiled programs are kept beyond the process. Until this is called, nowhere.
#pragma once

#include <stdint.h>

#include "base/error.h"

// directory is tier 2's, created if need be; NULL turns tiers 2 and 3 off. One that cannot be used, or that other users
// can write, costs a warning and turns them off too. remote_worker_argv, which ends with NULL, starts tier 3's worker;
// NULL for none. The environment is passed on to it. Call this while nothing is compiling, before or after
// runtime_start. It may be called again.
MUST_USE Error *cache_configure(const char *directory, int64_t max_bytes, const char *const *remote_worker_argv);
