// text.h: a growable byte string, kept NUL-terminated. All zeros is an empty one.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
  char *data;  // NULL until something is appended
  size_t length;
  size_t capacity;
} Text;

void text_append_bytes(Text *text, const void *bytes, size_t count);
void text_append(Text *text, const char *string);
void text_append_int(Text *text, int64_t value);
// Appends "1, 2, 3".
void text_append_ints(Text *text, const int64_t *values, int count);
void text_format(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_format_v(Text *text, const char *format, va_list arguments) PRINTF_LIKE(2, 0);

// Hands over the string, never NULL, and leaves the text empty. The caller frees it.
char *text_take(Text *text);
void text_destroy(Text *text);
