#include "pjrt/proto.h"

#include <string.h>

enum { WIRE_VARINT = 0, WIRE_SIZED = 2 };

static void append_varint(Text *message, uint64_t value) {
  do {
    uint8_t byte = (uint8_t)((value & 0x7f) | (value > 0x7f ? 0x80 : 0));
    text_append_bytes(message, &byte, 1);
    value >>= 7;
  } while (value);
}

static void append_sized(Text *message, int field, const char *bytes, size_t count) {
  append_varint(message, (uint64_t)field << 3 | WIRE_SIZED);
  append_varint(message, count);
  text_append_bytes(message, bytes, count);
}

void proto_int(Text *message, int field, int64_t value) {
  append_varint(message, (uint64_t)field << 3 | WIRE_VARINT);
  append_varint(message, (uint64_t)value);
}

void proto_string(Text *message, int field, const char *string) {
  append_sized(message, field, string, strlen(string));
}

void proto_message(Text *message, int field, Text *inner) {
  append_sized(message, field, inner->data, inner->length);
  text_destroy(inner);
}
