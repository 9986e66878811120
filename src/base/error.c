#include "base/error.h"

#include "base/memory.h"
#include "base/text.h"

Error *error_create_v(ErrorKind kind, const char *format, va_list arguments) {
  Text message = {0};
  text_format_v(&message, format, arguments);
  return mem_copy(&(Error){kind, text_take(&message)}, sizeof(Error));
}

Error *error_create(ErrorKind kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  Error *error = error_create_v(kind, format, arguments);
  va_end(arguments);
  return error;
}

Error *error_prefix(Error *error, const char *format, ...) {
  if (!error) return NULL;
  Text message = {0};
  va_list arguments;
  va_start(arguments, format);
  text_format_v(&message, format, arguments);
  va_end(arguments);
  text_format(&message, ": %s", error->message);
  free(error->message);
  error->message = text_take(&message);
  return error;
}

Error *error_copy(const Error *error) { return error ? error_create(error->kind, "%s", error->message) : NULL; }

void error_destroy(Error *error) {
  if (!error) return;
  free(error->message);
  free(error);
}
