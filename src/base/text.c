#include "base/text.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"

static void reserve(Text *text, size_t more) {
  if (text->length + more < text->capacity) return;
  text->capacity = 2 * (text->length + more) + 32;
  text->data = mem_resize(text->data, text->capacity);
}

void text_append_bytes(Text *text, const void *bytes, size_t count) {
  reserve(text, count);
  if (count) memcpy(text->data + text->length, bytes, count);
  text->length += count;
  text->data[text->length] = '\0';
}

void text_append(Text *text, const char *string) { text_append_bytes(text, string, strlen(string)); }

void text_append_int(Text *text, int64_t value) {
  char digits[24];
  char *end = digits + sizeof digits, *first = end;
  uint64_t magnitude = value < 0 ? -(uint64_t)value : (uint64_t)value;
  do {
    *--first = (char)('0' + magnitude % 10);
    magnitude /= 10;
  } while (magnitude);
  if (value < 0) *--first = '-';
  text_append_bytes(text, first, (size_t)(end - first));
}

void text_append_ints(Text *text, const int64_t *values, int count) {
  for (int i = 0; i < count; i++) {
    if (i) text_append(text, ", ");
    text_append_int(text, values[i]);
  }
}

void text_format_v(Text *text, const char *format, va_list arguments) {
  va_list measuring;
  va_copy(measuring, arguments);
  int length = vsnprintf(NULL, 0, format, measuring);
  va_end(measuring);
  if (length < 0) return;
  reserve(text, (size_t)length);
  vsnprintf(text->data + text->length, (size_t)length + 1, format, arguments);
  text->length += (size_t)length;
}

void text_format(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_format_v(text, format, arguments);
  va_end(arguments);
}

char *text_take(Text *text) {
  char *string = text->data ? text->data : mem_copy_string("");
  *text = (Text){0};
  return string;
}

void text_destroy(Text *text) {
  free(text->data);
  *text = (Text){0};
}
