#include "base/arena.h"

#include <stdalign.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

enum { FIRST_BLOCK_BYTES = 1 << 10, LARGEST_BLOCK_BYTES = 1 << 18 };

typedef struct ArenaBlock {
  struct ArenaBlock *older;
  size_t capacity;
  alignas(max_align_t) char data[];
} ArenaBlock;

void *arena_alloc(Arena *arena, size_t bytes) {
  bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
  if (!arena->newest || arena->used + bytes > arena->newest->capacity) {
    size_t usual = arena->newest ? MIN(2 * arena->newest->capacity, LARGEST_BLOCK_BYTES) : FIRST_BLOCK_BYTES;
    size_t capacity = MAX(bytes, usual);
    ArenaBlock *block = mem_alloc(sizeof *block + capacity);
    *block = (ArenaBlock){arena->newest, capacity};
    *arena = (Arena){block, 0};
  }
  void *piece = arena->newest->data + arena->used;
  arena->used += bytes;
  return memset(piece, 0, bytes);
}

void *arena_copy(Arena *arena, const void *source, size_t bytes) {
  void *copy = arena_alloc(arena, bytes);
  if (bytes) memcpy(copy, source, bytes);
  return copy;
}

const char *arena_format_v(Arena *arena, const char *format, va_list arguments) {
  Text text = {0};
  text_format_v(&text, format, arguments);
  const char *copy = arena_copy(arena, text.data ? text.data : "", text.length + 1);
  text_destroy(&text);
  return copy;
}

void arena_destroy(Arena *arena) {
  for (ArenaBlock *block = arena->newest, *older; block; block = older) {
    older = block->older;
    free(block);
  }
  *arena = (Arena){0};
}
