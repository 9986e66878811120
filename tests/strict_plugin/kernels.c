// kernels.c: hands each call of a Mosaic kernel to an interpreter, if a test has set one. Otherwise the CPU refuses it.
#include <stdlib.h>
#include <string.h>

#include "pjrt/foreign_api.h"
#include "strict.h"

// Returns whether it succeeded.
typedef bool (*Interpreter)(const char *config, size_t length, int64_t input_count, void **inputs, int64_t output_count,
                            void **outputs);
static Interpreter interpreter;

static XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame) {
  if (foreign_answer_query(frame)) return NULL;
  const XLA_FFI_ByteSpan *config = frame->attrs.attrs[0];
  RULE(interpreter(config->ptr, config->len, frame->args.size, frame->args.args, frame->rets.size, frame->rets.rets),
       "a Mosaic kernel is faulty");
  return NULL;
}

__attribute__((visibility("default"))) void strict_interpret_kernels(Interpreter with) {
  const PJRT_Extension_Base *base = host->extension_start;
  while (base->type != PJRT_Extension_Type_FFI) base = base->next;
  ForeignRegistration registration = foreign_registration("tpu_custom_call", handle);
  RULE(interpreter || !((const ForeignExtension *)base)->register_handler(&registration), "the CPU plugin has no FFI");
  interpreter = with;
}

char *kernels_for_host(const char *code, size_t size) {
  static const char call[] = "call_target_name = \"tpu_custom_call\", backend_config = ";
  char *out;
  size_t length;
  FILE *stream = open_memstream(&out, &length);
  const char *at = code, *end = code + size;
  for (const char *found; interpreter && (found = memmem(at, (size_t)(end - at), call, sizeof call - 1));) {
    const char *config = found + sizeof call - 1, *after = strchr(config + 1, '"') + 1;
    fprintf(stream, "%.*s{config = %.*s}, api_version = 4 : i32", (int)(config - at), at, (int)(after - config),
            config);
    at = after;
  }
  fwrite(at, 1, (size_t)(end - at), stream);
  fclose(stream);
  return out;
}
