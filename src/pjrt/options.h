// options.h: the user's compiler options, as an immutable, interned set that lives as long as the process.
#pragma once

#include "base/error.h"
#include "base/hash.h"

// NULL stands for the defaults wherever options are taken.
typedef struct CompileOptions CompileOptions;

// Sets *out to base with key set to value. Equal sets are the same pointer. Thread-safe.
MUST_USE Error *compile_options_with(const CompileOptions *base, const char *key, const char *value,
                                     const CompileOptions **out);
Fingerprint compile_options_fingerprint(const CompileOptions *options);
