// check.h: asking the real libtpu, with no TPU, whether it accepts a program. Callable from any thread.
#pragma once

#include <stdbool.h>

#include "pjrt/offline.h"

// Sets the targets, such as "v5e-1,v6e-1", for which every executable requested from now on is also compiled, and if
// warms is set kept in the cache. NULL or "" turns that off, and then the paths may be NULL. Starts nothing. The
// environment is copied for the workers, so call this where no other thread is changing it. After an error the earlier
// settings stand.
MUST_USE Error *check_configure(const char *targets, bool warms, const char *worker_path, const char *libtpu_path);
bool check_is_enabled(void);

// What check_configure was last given. Immutable, and lives as long as the process.
typedef struct {
  Fingerprint fingerprint;  // all zeros when there are no targets
  int target_count;
  const OfflineTarget **targets;
  bool warms;
  const WorkerLaunch *launch;
} CheckSettings;
const CheckSettings *check_settings(void);

// Needs the paths to have been configured, but no targets. The job borrows the text.
MUST_USE Error *check_prepare_job(const char *target, const Text *stablehlo, const CompileOptions *options,
                                  OfflineJob *out);
// Blocks. A refusal names the target and gives libtpu's reason.
MUST_USE Error *check_compile(const OfflineJob *job);
