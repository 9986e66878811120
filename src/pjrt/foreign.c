#include "pjrt/foreign.h"

#include <string.h>
#include <xla/ffi/api/c_api.h>

#include "pjrt/client.h"

// No package ships the header of PJRT's FFI extension. This is what the host plugin expects.
typedef struct {
  size_t struct_size;
  const char *name;
  size_t name_length;
  XLA_FFI_Handler *handler;
  const char *platform;
  size_t platform_length;
  int traits;
} Registration;

typedef struct {
  PJRT_Extension_Base base;
  void *unused[2];
  PJRT_Error *(*register_handler)(Registration *registration);
} Extension;

// The plugin's version of the FFI, which is older than the header's.
enum { FFI_MAJOR = 0, FFI_MINOR = 1 };

static ForeignFunction registered;

static XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, FFI_MAJOR, FFI_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  const XLA_FFI_Scalar *index = frame->attrs.attrs[0];
  const XLA_FFI_Buffer *input = frame->args.args[0], *output = frame->rets.rets[0];
  Error *error = registered(*(const int32_t *)index->value, input->data, output->data);
  if (!error) return NULL;
  XLA_FFI_Error *converted = frame->api->XLA_FFI_Error_Create(&(XLA_FFI_Error_Create_Args){
      XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, error->message, XLA_FFI_Error_Code_UNAVAILABLE});
  error_destroy(error);
  return converted;
}

Error *foreign_register(const char *name, ForeignFunction function) {
  const Extension *extension = plugin_extension(pjrt_client.api, PJRT_Extension_Type_FFI);
  if (!extension || extension->base.struct_size < sizeof(Extension) || strcmp(pjrt_client.info.platform, "cpu") != 0)
    return error_create(ERR_NOT_IMPLEMENTED, "tpu_dist needs a TPU or OpenXLA's CPU plugin, but the plugin is for %s",
                        pjrt_client.info.platform);
  registered = function;
  Registration registration = {sizeof registration, name, strlen(name), handle, "Host", strlen("Host")};
  return plugin_take_error(pjrt_client.api, extension->register_handler(&registration));
}
