// arena.h: scratch memory that is released as a whole. All zeros is an empty arena. Not thread-safe.
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct {
  struct ArenaBlock *newest;
  size_t used;
} Arena;

// Zeroed, and aligned for any type.
void *arena_alloc(Arena *arena, size_t bytes);
void *arena_copy(Arena *arena, const void *source, size_t bytes);
const char *arena_format_v(Arena *arena, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
void arena_destroy(Arena *arena);

#define ARENA_ARRAY(arena, Type, count) ((Type *)arena_alloc((arena), (size_t)(count) * sizeof(Type)))
