#include "pjrt/check.h"

#include <pthread.h>
#include <string.h>

#include "base/arena.h"
#include "base/memory.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// Holds every set of settings there has been, as compiles in flight may still use old ones.
static Arena arena;
static const CheckSettings *_Atomic current = &(const CheckSettings){0};

static Error *parse_targets(const char *targets, CheckSettings *settings) {
  char *rest = arena_copy(&arena, targets, strlen(targets) + 1);
  settings->targets = ARENA_ARRAY(&arena, const OfflineTarget *, strlen(targets) / 2 + 1);
  for (const char *name; (name = strsep(&rest, ", \t\n"));) {
    if (!*name) continue;
    const OfflineTarget *target;
    TRY(offline_target_find(name, &target));
    bool repeated = false;
    for (int i = 0; i < settings->target_count; i++) repeated |= settings->targets[i] == target;
    if (!repeated) settings->targets[settings->target_count++] = target;
  }
  return NULL;
}

static Error *configure(const char *targets, bool warms, const char *worker_path, const char *libtpu_path) {
  CheckSettings *settings = ARENA_ARRAY(&arena, CheckSettings, 1);
  TRY(error_prefix(parse_targets(targets ? targets : "", settings), "TORCH_TPU_CHECK_TARGET"));
  settings->launch = current->launch;
  settings->warms = warms;
  if (worker_path && libtpu_path) TRY(worker_launch_create(&arena, worker_path, libtpu_path, &settings->launch));
  if (settings->target_count && !settings->launch)
    return error_create(ERR_INTERNAL, "check targets were given without the paths of the worker and of libtpu");
  for (int i = 0; i < settings->target_count; i++) {
    hash_string(&settings->fingerprint, settings->targets[i]->name);
    hash_fingerprint(&settings->fingerprint, settings->launch->libtpu_identity);
  }
  current = settings;
  return NULL;
}

Error *check_configure(const char *targets, bool warms, const char *worker_path, const char *libtpu_path) {
  pthread_mutex_lock(&mutex);
  Error *error = configure(targets, warms, worker_path, libtpu_path);
  pthread_mutex_unlock(&mutex);
  return error;
}

const CheckSettings *check_settings(void) { return current; }

bool check_is_enabled(void) { return current->target_count > 0; }

Error *check_compile(const OfflineJob *job) {
  Message reply = {0};
  offline_compile(job, NULL, &reply);
  Error *error = offline_error(job, &reply);
  message_destroy(&reply);
  return error;
}

Error *check_prepare_job(const char *target_name, const Text *stablehlo, const CompileOptions *options,
                         OfflineJob *out) {
  *out = (OfflineJob){current->launch, NULL, stablehlo, options};
  TRY(offline_target_find(target_name, &out->target));
  return out->launch ? NULL : error_create(ERR_INTERNAL, "the paths of the worker and of libtpu are not configured");
}
