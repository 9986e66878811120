#include "pjrt/profiler.h"

#include "pjrt/client.h"
#include "pjrt/profiler_api.h"

static const ProfilerApi *api;
static void *profiler;

static Error *take(ProfilerError *theirs) {
  if (!theirs) return NULL;
  ProfilerErrorArgs args = {sizeof args, .error = theirs};
  api->error_message(&args);
  Error *error = error_create(ERR_RUNTIME, "the plugin's profiler says: %.*s", (int)args.message_length, args.message);
  api->error_destroy(&(ProfilerErrorArgs){offsetof(ProfilerErrorArgs, message), .error = theirs});
  return error;
}

static Error *call(ProfilerError *(*function)(ProfilerArgs *args)) {
  return take(function(&(ProfilerArgs){offsetof(ProfilerArgs, data), profiler}));
}

static void destroy(void) {
  error_destroy(call(api->destroy));
  profiler = NULL;
}

Error *plugin_profiler_start(const char *options, size_t length, bool *has_started) {
  const ProfilerExtension *extension = plugin_extension(pjrt_client.api, PJRT_Extension_Type_Profiler);
  *has_started = false;
  if (!extension || !(api = extension->api)) return NULL;
  ProfilerCreateArgs create = {sizeof create, options, length};
  TRY(take(api->create(&create)));
  profiler = create.profiler;
  Error *error = call(api->start);
  if (error) destroy();
  *has_started = !error;
  return error;
}

Error *plugin_profiler_stop(Text *space) {
  if (!profiler) return NULL;
  ProfilerArgs collected = {sizeof collected, profiler};
  Error *error = call(api->stop);
  if (!error) error = take(api->collect(&collected));
  if (!error && collected.data) text_append_bytes(space, collected.data, collected.data_length);
  destroy();
  return error;
}
