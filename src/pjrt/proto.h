// proto.h: appending fields to a message in the protocol buffer wire format.
#pragma once

#include "base/text.h"

// Also for bools and enums.
void proto_int(Text *message, int field, int64_t value);
void proto_string(Text *message, int field, const char *string);
// Takes the inner message, leaving it empty.
void proto_message(Text *message, int field, Text *inner);
