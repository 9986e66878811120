#include "base/warning.h"

#include <stdbool.h>
#include <stdio.h>

#include "base/text.h"

void warn_once(atomic_bool *warned, const char *format, ...) {
  if (atomic_exchange(warned, true)) return;
  Text line = {0};
  text_append(&line, "systolic: warning: ");
  va_list arguments;
  va_start(arguments, format);
  text_format_v(&line, format, arguments);
  va_end(arguments);
  for (size_t i = 0; i < line.length; i++)
    if (line.data[i] == '\n') line.data[i] = ' ';
  text_append(&line, "\n");
  fputs(line.data, stderr);
  text_destroy(&line);
}
