// memory.h: host allocation for the core's own bookkeeping.
//
// These allocations are small, and abort the process when they fail. Whatever grows with a tensor's data is allocated
// with plain malloc, and its failure is reported as ERR_OUT_OF_MEMORY.
#pragma once

#include <stddef.h>
#include <stdlib.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))

void *mem_alloc(size_t bytes);
void *mem_zeroed(size_t bytes);
void *mem_resize(void *block, size_t bytes);
void *mem_copy(const void *source, size_t bytes);
char *mem_copy_string(const char *text);

// A growable array. All zeros is an empty one.
#define VECTOR(Type) \
  struct {           \
    Type *items;     \
    int count;       \
    int capacity;    \
  }

#define VECTOR_PUSH(vector, ...)                                                                       \
  do {                                                                                                 \
    if ((vector).count == (vector).capacity) {                                                         \
      (vector).capacity = (vector).capacity ? 2 * (vector).capacity : 8;                               \
      (vector).items = mem_resize((vector).items, (size_t)(vector).capacity * sizeof *(vector).items); \
    }                                                                                                  \
    (vector).items[(vector).count] = (__VA_ARGS__);                                                    \
    (vector).count++;                                                                                  \
  } while (0)

#define VECTOR_FREE(vector) (free((vector).items), (vector).items = NULL, (vector).count = (vector).capacity = 0)
