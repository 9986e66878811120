// warning.h: one line on stderr about trouble that the work can go on without.
#pragma once

#include <stdatomic.h>

#include "base/error.h"

// Prints only the first time that it is given this flag. Thread-safe.
void warn_once(atomic_bool *warned, const char *format, ...) PRINTF_LIKE(2, 3);
