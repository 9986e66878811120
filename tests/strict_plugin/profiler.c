// profiler.c: a profiler extension, whose profile is one plane with one event. It reports the options that it is given.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt/profiler_api.h"
#include "strict.h"

// An XSpace, and the zero byte that some plugins put after it.
static const char SPACE[] =
    "\x0a\x37\x12\x0d/device:TPU:0"
    "\x1a\x14\x12\x07XLA Ops\x22\x09\x08\x01\x10\x00\x18\x80\xad\xe2\x04"
    "\x22\x10\x08\x01\x12\x0c\x08\x01\x12\x08"
    "fusion.1";

static enum { NONE, CREATED, STARTED, STOPPED } state;
static char *collected;

static void destroy_error(ProfilerErrorArgs *args) { free(args->error); }

static void describe_error(ProfilerErrorArgs *args) {
  args->message = (const char *)args->error;
  args->message_length = strlen(args->message);
}

static ProfilerError *create(ProfilerCreateArgs *args) {
  RULE(args->struct_size == sizeof *args && state == NONE, "a profiler was created wrongly, or beside another");
  host_client();
  if (memmem(args->options, args->options_length, "unknown", 7)) return (ProfilerError *)strdup("an option is unknown");
  FILE *report = open_report();
  fputs("profile_options=", report);
  for (size_t i = 0; i < args->options_length; i++) fprintf(report, "%02x", (unsigned char)args->options[i]);
  fputs("\n", report);
  fclose(report);
  state = CREATED;
  args->profiler = &state;
  return NULL;
}

static ProfilerError *advance(const ProfilerArgs *args, int from, int to) {
  RULE(args->struct_size == offsetof(ProfilerArgs, data) && args->profiler == &state && (int)state == from,
       "a profiler was used out of order");
  state = to;
  return NULL;
}

static ProfilerError *start(ProfilerArgs *args) { return advance(args, CREATED, STARTED); }

static ProfilerError *stop(ProfilerArgs *args) { return advance(args, STARTED, STOPPED); }

static ProfilerError *collect(ProfilerArgs *args) {
  RULE(args->struct_size == sizeof *args && state == STOPPED && !args->data, "a profile was collected out of order");
  args->data = collected = memcpy(malloc(sizeof SPACE), SPACE, sizeof SPACE);
  args->data_length = sizeof SPACE;
  return NULL;
}

static ProfilerError *destroy(ProfilerArgs *args) {
  explicit_bzero(collected, sizeof SPACE);
  free(collected);
  return advance(args, STOPPED, NONE);
}

void profiler_install(PJRT_Api *api) {
  static const ProfilerApi own = {sizeof own, NULL,    destroy_error, describe_error, NULL,
                                  create,     destroy, start,         stop,           collect};
  static ProfilerExtension extension = {{sizeof extension, PJRT_Extension_Type_Profiler}, &own};
  api->extension_start = &extension.base;
}
