#include "worker/compiler.h"

#include <string.h>

#include "base/map.h"
#include "base/memory.h"
#include "pjrt/plugin.h"
#include "pjrt/target.h"

static const PJRT_Api *api;
static Map topologies;

static Error *find_topology(const char *target_name, PJRT_TopologyDescription **out) {
  Fingerprint key = {0};
  hash_string(&key, target_name);
  *out = map_get(&topologies, key);
  if (*out) return NULL;

  const OfflineTarget *target;
  TRY(offline_target_find(target_name, &target));
  PJRT_NamedValue bounds =
      plugin_named_value("chips_per_host_bounds", PJRT_NamedValue_kInt64List, COUNT_OF(target->chips_per_host));
  bounds.int64_array_value = target->chips_per_host;
  PJRT_TopologyDescription_Create_Args create = {.topology_name = target->topology,
                                                 .topology_name_size = strlen(target->topology),
                                                 .create_options = &bounds,
                                                 .num_options = 1};
  TRY(error_prefix(PLUGIN_CALL(api, TopologyDescription_Create, &create), "the plugin does not know the topology %s",
                   target->topology));
  map_put(&topologies, key, create.topology);
  *out = create.topology;
  return NULL;
}

static Error *compile_request(const PJRT_TopologyDescription *topology, const Message *request) {
  size_t length = 0;
  const char *stablehlo = message_field(request, FIELD_PROGRAM, &length);
  PJRT_Program program = plugin_program(stablehlo, length);
  PJRT_Compile_Args compile = {.topology = topology, .program = &program};
  compile.compile_options = message_field(request, FIELD_OPTIONS, &compile.compile_options_size);
  TRY(PLUGIN_CALL(api, Compile, &compile));
  PJRT_Executable_Destroy_Args destroy = {.executable = compile.executable};
  return PLUGIN_CALL(api, Executable_Destroy, &destroy);
}

void compiler_answer(const char *libtpu_path, const Message *request, Message *reply) {
  PJRT_TopologyDescription *topology = NULL;
  Error *failure = api ? NULL : plugin_load(libtpu_path, &api);
  if (!failure) failure = find_topology(message_field(request, FIELD_TARGET, NULL), &topology);
  Error *error = failure ? failure : compile_request(topology, request);
  if (error) message_add_string(reply, failure ? FIELD_FAILURE : FIELD_REFUSAL, error->message);
  error_destroy(error);
}
