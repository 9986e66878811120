// foreign_api.h: PJRT's FFI extension, whose header no package ships. This is what the host plugin expects.
#pragma once

#include <pjrt_c_api.h>
#include <stdbool.h>
#include <string.h>
#include <xla/ffi/api/c_api.h>

typedef struct {
  size_t struct_size;
  const char *name;
  size_t name_length;
  XLA_FFI_Handler *handler;
  const char *platform;
  size_t platform_length;
  int traits;
} ForeignRegistration;

typedef struct {
  PJRT_Extension_Base base;
  void *unused[2];
  PJRT_Error *(*register_handler)(ForeignRegistration *registration);
} ForeignExtension;

static inline ForeignRegistration foreign_registration(const char *name, XLA_FFI_Handler *handler) {
  return (ForeignRegistration){sizeof(ForeignRegistration), name, strlen(name), handler, "Host", strlen("Host")};
}

// A handler's first call only asks for its version, which must be the plugin's, older than the header's.
static inline bool foreign_answer_query(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, 0, 1};
  metadata->traits = 0;
  return true;
}
