#include "base/memory.h"

#include <stdio.h>
#include <string.h>

static void *or_abort(void *block) {
  if (block) return block;
  fputs("systolic: the host is out of memory\n", stderr);
  abort();
}

void *mem_alloc(size_t bytes) { return or_abort(malloc(MAX(bytes, 1))); }

void *mem_zeroed(size_t bytes) { return or_abort(calloc(1, MAX(bytes, 1))); }

void *mem_resize(void *block, size_t bytes) { return or_abort(realloc(block, MAX(bytes, 1))); }

void *mem_copy(const void *source, size_t bytes) {
  void *copy = mem_alloc(bytes);
  if (bytes) memcpy(copy, source, bytes);
  return copy;
}

char *mem_copy_string(const char *text) { return mem_copy(text, strlen(text) + 1); }
