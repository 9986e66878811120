#include "pjrt/check.h"

#include <pthread.h>
#include <string.h>

#include "base/arena.h"
#include "base/memory.h"
#include "pjrt/workers.h"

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

static Error *configure(const char *targets, const char *worker_path, const char *libtpu_path) {
  CheckSettings *settings = ARENA_ARRAY(&arena, CheckSettings, 1);
  TRY(error_prefix(parse_targets(targets ? targets : "", settings), "TORCH_TPU_CHECK_TARGET"));
  settings->launch = current->launch;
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

Error *check_configure(const char *targets, const char *worker_path, const char *libtpu_path) {
  pthread_mutex_lock(&mutex);
  Error *error = configure(targets, worker_path, libtpu_path);
  pthread_mutex_unlock(&mutex);
  return error;
}

const CheckSettings *check_settings(void) { return current; }

bool check_is_enabled(void) { return current->target_count > 0; }

static Message request_for(const CheckSettings *settings, const OfflineTarget *target, const Text *stablehlo,
                           const CompileOptions *options) {
  Text proto = {0};
  compile_options_encode(options, &(CompileDestination){"tpu", 0, settings->launch->xla_flags}, stablehlo->length,
                         &proto);
  Message request = {0};
  message_add_string(&request, FIELD_TARGET, target->name);
  message_add(&request, FIELD_OPTIONS, proto.data, proto.length);
  message_add(&request, FIELD_PROGRAM, stablehlo->data, stablehlo->length);
  text_destroy(&proto);
  return request;
}

Fingerprint check_key(const CheckSettings *settings, const OfflineTarget *target, const Text *stablehlo,
                      const CompileOptions *options) {
  Message request = request_for(settings, target, stablehlo, options);
  Fingerprint key = settings->launch->libtpu_identity;
  hash_bytes(&key, request.encoded.data, request.encoded.length);
  message_destroy(&request);
  return key;
}

Error *check_compile(const CheckSettings *settings, const OfflineTarget *target, const Text *stablehlo,
                     const CompileOptions *options) {
  Message request = request_for(settings, target, stablehlo, options), reply = {0};
  workers_ask(settings->launch, &request, &reply);
  const char *refusal = message_field(&reply, FIELD_REFUSAL, NULL);
  const char *failure = message_field(&reply, FIELD_FAILURE, NULL);
  Error *error = NULL;
  if (refusal)
    error = error_create(ERR_RUNTIME, "libtpu refused to compile the program for %s: %s", target->name, refusal);
  else if (failure)
    error = error_create(ERR_RUNTIME, "Cannot check the program for %s: %s", target->name, failure);
  message_destroy(&request);
  message_destroy(&reply);
  return error;
}

Error *check_program(const char *stablehlo, const char *target_name) {
  const CheckSettings *settings = current;
  const OfflineTarget *target;
  TRY(offline_target_find(target_name, &target));
  if (!settings->launch) return error_create(ERR_INTERNAL, "the paths of the worker and of libtpu are not configured");
  Text text = {0};
  text_append(&text, stablehlo);
  Error *error = check_compile(settings, target, &text, NULL);
  text_destroy(&text);
  return error;
}
