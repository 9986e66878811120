#include "pjrt/options.h"

#include <pthread.h>
#include <string.h>

#include "base/map.h"
#include "base/memory.h"
#include "base/warning.h"
#include "pjrt/proto.h"

typedef struct {
  const char *key, *value;
} Option;

struct CompileOptions {
  Fingerprint fingerprint;
  int device_count, count;
  Option sorted[];
};

// Field numbers in XLA's compile_options.proto and xla_data.proto.
enum { COMPILE_BUILD_OPTIONS = 3, COMPILE_OVERRIDES = 7 };
enum { BUILD_REPLICAS = 4, BUILD_PARTITIONS = 5, BUILD_USE_SPMD = 6, BUILD_DEVICES = 9, BUILD_USE_SHARDY = 19 };
enum { BUILD_OPTIMIZATION_LEVEL = 24, BUILD_MEMORY_FITTING_LEVEL = 25 };
enum { DEVICES_REPLICAS = 1, DEVICES_COMPUTATIONS = 2, DEVICES_OF_COMPUTATION = 3, COMPUTATION_DEVICE_IDS = 1 };
enum { MAP_KEY = 1, MAP_VALUE = 2 };
enum { OVERRIDE_STRING = 1 };

// A program of one op, or of a few.
enum { SMALL_PROGRAM_BYTES = 8192 };

#define DISABLED_PASSES "xla_disable_hlo_passes"
// It turns reshapes into bitcasts before fusion. On the CPU a dynamic_update_slice of a bitcast then runs in place even
// if its update reads the same buffer, as in x[1:] = x[:-1] * 2 with an unsqueeze after it (openxla/xla#49176).
#define UNSAFE_PASS "reshape-decomposer"

static const struct {
  const char *platform;  // NULL for all
  Option option;
  bool small_programs_only;
} defaults[] = {
    // PyTorch rounds after every op, and fusing must not change results.
    {NULL, {"xla_allow_excess_precision", "False"}, false},
    {"tpu", {"xla_optimization_level", "O1"}, false},
    {"tpu", {"xla_tpu_autofdo", "false"}, false},
    {"tpu", {"xla_tpu_vmem_scavenging_mode", "SAFE_IFF_KERNEL_REQUIRED"}, false},
    // Otherwise the maximum of NaN and a number may be the number.
    {"cpu", {"xla_cpu_enable_fast_min_max", "False"}, false},
    // XLA gives large products to XNNPACK on some AMD processors. That packs a right operand which is a parameter once
    // for each address, so it would go on multiplying by a weight's old values after an update in place.
    {"cpu", {"xla_cpu_use_xnnpack", "False"}, false},
    {"cpu", {DISABLED_PASSES, UNSAFE_PASS}, false},
    // Doubles the speed of transcendental functions with AVX-512, and changes nothing without it.
    {"cpu", {"xla_cpu_prefer_vector_width", "512"}, false},
    // The older emitters compile small programs a quarter faster, but take ten seconds over a chain of 64 ops.
    {"cpu", {"xla_cpu_use_fusion_emitters", "False"}, true},
};

static pthread_mutex_t interned_mutex = PTHREAD_MUTEX_INITIALIZER;
static Map interned;

static int count_of(const CompileOptions *options) { return options ? options->count : 0; }

// The field that a *_level key sets. Zero for any other key.
static int level_field(const char *key) {
  if (strcmp(key, "xla_optimization_level") == 0) return BUILD_OPTIMIZATION_LEVEL;
  return strcmp(key, "xla_memory_fitting_level") == 0 ? BUILD_MEMORY_FITTING_LEVEL : 0;
}

// XLA's EffortLevel. Zero for a name that is none.
static int effort_level(const char *name) {
  static const char *const names[] = {"O0", "O1", "O2", "O3"};
  for (int i = 0; i < COUNT_OF(names); i++)
    if (strcmp(name, names[i]) == 0) return 10 * i + 9;
  return 0;
}

// XLA parses a string as the option's own type, which spares us knowing it, but takes one spelling of each bool.
static const char *in_xla_spelling(const char *value) {
  if (strcasecmp(value, "true") == 0) return "True";
  return strcasecmp(value, "false") == 0 ? "False" : value;
}

// Takes the candidate, whose strings are still borrowed.
static const CompileOptions *intern(CompileOptions *candidate) {
  candidate->fingerprint = (Fingerprint){0};
  for (int i = 0; i < candidate->count; i++) {
    hash_string(&candidate->fingerprint, candidate->sorted[i].key);
    hash_string(&candidate->fingerprint, candidate->sorted[i].value);
  }
  hash_int(&candidate->fingerprint, candidate->device_count);
  pthread_mutex_lock(&interned_mutex);
  CompileOptions *options = map_get(&interned, candidate->fingerprint);
  if (options) {
    free(candidate);
  } else {
    options = candidate;
    for (Option *option = options->sorted; option < options->sorted + options->count; option++)
      *option = (Option){mem_copy_string(option->key), mem_copy_string(option->value)};
    map_put(&interned, options->fingerprint, options);
  }
  pthread_mutex_unlock(&interned_mutex);
  return options;
}

Error *compile_options_with(const CompileOptions *base, const char *key, const char *value,
                            const CompileOptions **out) {
  if (!*key) return error_create(ERR_VALUE, "a compiler option needs a name");
  if (level_field(key) && !effort_level(value))
    return error_create(ERR_VALUE, "%s must be one of O0, O1, O2 and O3, but got '%s'", key, value);

  static atomic_bool warned;
  if (strcmp(key, "xla_cpu_use_xnnpack") == 0 && strcasecmp(value, "false") != 0)
    warn_once(&warned, "with %s, products may go on using a weight's old values after it is updated in place", key);

  CompileOptions *options = mem_zeroed(sizeof *options + (size_t)(count_of(base) + 1) * sizeof(Option));
  for (int i = 0; i < count_of(base); i++)
    if (strcmp(base->sorted[i].key, key) < 0) options->sorted[options->count++] = base->sorted[i];
  options->sorted[options->count++] = (Option){key, in_xla_spelling(value)};
  for (int i = 0; i < count_of(base); i++)
    if (strcmp(base->sorted[i].key, key) > 0) options->sorted[options->count++] = base->sorted[i];
  options->device_count = compile_options_device_count(base);
  *out = intern(options);
  return NULL;
}

const CompileOptions *compile_options_across(const CompileOptions *options, int device_count) {
  if (device_count == compile_options_device_count(options)) return options;
  CompileOptions *copy =
      options ? mem_copy(options, sizeof *copy + (size_t)options->count * sizeof(Option)) : mem_zeroed(sizeof *copy);
  copy->device_count = device_count;
  return intern(copy);
}

int compile_options_device_count(const CompileOptions *options) { return options ? options->device_count : 0; }

Fingerprint compile_options_fingerprint(const CompileOptions *options) {
  return options ? options->fingerprint : (Fingerprint){0};
}

static bool has_key(const CompileOptions *options, const char *key) {
  for (int i = 0; i < count_of(options); i++)
    if (strcmp(options->sorted[i].key, key) == 0) return true;
  return false;
}

const CompileOptions *compile_options_for_compiled_graph(const CompileOptions *options) {
  if (!has_key(options, "xla_optimization_level"))
    error_destroy(compile_options_with(options, "xla_optimization_level", "O2", &options));
  return options;
}

static bool names_flag(const char *flags, const char *name) {
  for (const char *at = flags; (at = strstr(at, name)); at++)
    if (at > flags && at[-1] == '-' && strchr("= \t\n", at[strlen(name)])) return true;
  return false;
}

static bool starts_with(const char *string, const char *prefix) { return strncmp(string, prefix, strlen(prefix)) == 0; }

// One script runs on the host and on a TPU, and neither compiler knows the other's options.
static bool is_for_another_platform(const char *key, const char *platform) {
  static atomic_bool warned;
  if (starts_with(key, "xla_cpu_")) return strcmp(platform, "cpu") != 0;
  if (!starts_with(key, "xla_tpu_") || strcmp(platform, "tpu") == 0) return false;
  warn_once(&warned, "%s and other xla_tpu_* options have no effect on the %s runtime", key, platform);
  return true;
}

static void encode_option(Option option, Text *build, Text *compile) {
  if (level_field(option.key)) {
    proto_int(build, level_field(option.key), effort_level(option.value));
    return;
  }
  Text entry = {0}, value = {0};
  proto_string(&value, OVERRIDE_STRING, option.value);
  proto_string(&entry, MAP_KEY, option.key);
  proto_message(&entry, MAP_VALUE, &value);
  proto_message(compile, COMPILE_OVERRIDES, &entry);
}

// Each device is a partition, as Mosaic needs, rather than a replica.
static void encode_devices(int count, const int *ids, Text *build) {
  Text devices = {0};
  proto_int(&devices, DEVICES_REPLICAS, 1);
  proto_int(&devices, DEVICES_COMPUTATIONS, count);
  for (int i = 0; i < count; i++) {
    Text computation = {0};
    proto_int(&computation, COMPUTATION_DEVICE_IDS, ids[i]);
    proto_message(&devices, DEVICES_OF_COMPUTATION, &computation);
  }
  proto_int(build, BUILD_REPLICAS, 1);
  proto_int(build, BUILD_PARTITIONS, count);
  proto_message(build, BUILD_DEVICES, &devices);
}

static void check_disabled_passes(const CompileOptions *options, const CompileDestination *destination) {
  static atomic_bool warned;
  const char *list = names_flag(destination->xla_flags, DISABLED_PASSES) ? destination->xla_flags : UNSAFE_PASS;
  for (int i = 0; i < count_of(options); i++)
    if (strcmp(options->sorted[i].key, DISABLED_PASSES) == 0) list = options->sorted[i].value;
  if (strcmp(destination->platform, "cpu") == 0 && !strstr(list, UNSAFE_PASS))
    warn_once(&warned, "add " UNSAFE_PASS " to " DISABLED_PASSES ", or a write to a slice may give wrong values");
}

void compile_options_encode(const CompileOptions *options, const CompileDestination *destination, size_t program_bytes,
                            Text *proto) {
  check_disabled_passes(options, destination);
  Text build = {0};
  int spanned = destination->slice ? compile_options_device_count(options) : 0;
  encode_devices(MAX(spanned, 1), spanned ? destination->slice : &destination->device_id, &build);
  if (strcmp(destination->platform, "tpu") == 0) {
    // Collectives and Mosaic's remote copies need the first, and ragged_dot the second.
    proto_int(&build, BUILD_USE_SPMD, true);
    proto_int(&build, BUILD_USE_SHARDY, true);
  }
  for (int i = 0; i < COUNT_OF(defaults); i++) {
    Option option = defaults[i].option;
    if (defaults[i].platform && strcmp(defaults[i].platform, destination->platform) != 0) continue;
    if (defaults[i].small_programs_only && program_bytes > SMALL_PROGRAM_BYTES) continue;
    if (!has_key(options, option.key) && !names_flag(destination->xla_flags, option.key))
      encode_option(option, &build, proto);
  }
  for (int i = 0; i < count_of(options); i++)
    if (!is_for_another_platform(options->sorted[i].key, destination->platform))
      encode_option(options->sorted[i], &build, proto);
  proto_message(proto, COMPILE_BUILD_OPTIONS, &build);
}
