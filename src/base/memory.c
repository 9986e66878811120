#include "base/memory.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fault.h"

// It is never touched. It counts against the limits on address space and on commitments, which are what fail malloc.
enum { RESERVE_BYTES = 256 << 20 };
static void *_Atomic reserve;

bool mem_renew_reserve(void) {
  if (atomic_load_explicit(&reserve, memory_order_relaxed)) return false;
  void *pages = mmap(NULL, RESERVE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages != MAP_FAILED) atomic_store(&reserve, pages);
  return true;
}

static void *resize_from_reserve(void *block, size_t bytes) {
  void *pages = atomic_exchange(&reserve, NULL);
  if (pages) munmap(pages, RESERVE_BYTES);
  void *moved = realloc(block, MAX(bytes, 1));
  if (moved) return moved;
  fputs("systolic: the host is out of memory, and the reserve is spent\n", stderr);
  abort();
}

void *mem_alloc(size_t bytes) {
  void *block = fault_is_due(FAULT_ALLOCATION) ? NULL : malloc(MAX(bytes, 1));
  return block ? block : resize_from_reserve(NULL, bytes);
}

void *mem_zeroed(size_t bytes) {
  void *block = fault_is_due(FAULT_ALLOCATION) ? NULL : calloc(1, MAX(bytes, 1));
  return block ? block : memset(resize_from_reserve(NULL, bytes), 0, bytes);
}

void *mem_resize(void *block, size_t bytes) {
  void *moved = fault_is_due(FAULT_ALLOCATION) ? NULL : realloc(block, MAX(bytes, 1));
  return moved ? moved : resize_from_reserve(block, bytes);
}

void *mem_copy(const void *source, size_t bytes) {
  void *copy = mem_alloc(bytes);
  if (bytes) memcpy(copy, source, bytes);
  return copy;
}

char *mem_copy_string(const char *text) { return mem_copy(text, strlen(text) + 1); }
