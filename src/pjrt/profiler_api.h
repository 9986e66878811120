// profiler_api.h: the layout of PJRT's profiler extension, whose header no package ships.
#pragma once

#include <pjrt_c_api.h>

typedef struct ProfilerError ProfilerError;

// Each call takes a prefix of one of these, whose size it is told.
typedef struct {
  size_t struct_size;
  void *unused;
  ProfilerError *error;
  const char *message;
  size_t message_length;
} ProfilerErrorArgs;

typedef struct {
  size_t struct_size;
  const char *options;
  size_t options_length;
  void *profiler;
} ProfilerCreateArgs;

typedef struct {
  size_t struct_size;
  void *profiler;
  const char *data;  // NULL asks the plugin for a buffer of its own
  size_t data_length;
} ProfilerArgs;

typedef struct {
  size_t struct_size;
  void *unused;
  void (*error_destroy)(ProfilerErrorArgs *args);
  void (*error_message)(ProfilerErrorArgs *args);
  void *error_code;
  ProfilerError *(*create)(ProfilerCreateArgs *args);
  ProfilerError *(*destroy)(ProfilerArgs *args);
  ProfilerError *(*start)(ProfilerArgs *args);
  ProfilerError *(*stop)(ProfilerArgs *args);
  ProfilerError *(*collect)(ProfilerArgs *args);
} ProfilerApi;

typedef struct {
  PJRT_Extension_Base base;
  const ProfilerApi *api;
} ProfilerExtension;
