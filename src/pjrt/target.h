// target.h: TPUs that libtpu can compile for without having one, by the names that Google Cloud gives them.
#pragma once

#include <stdint.h>

#include "base/error.h"

typedef struct {
  const char *name;      // "v5e-4"
  const char *topology;  // libtpu's name for it
  int64_t chips_per_host[3];
} OfflineTarget;

// ERR_VALUE, listing the known names, if this is not one. The result lives as long as the process.
MUST_USE Error *offline_target_find(const char *name, const OfflineTarget **out);
