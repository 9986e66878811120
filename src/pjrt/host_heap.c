#include "pjrt/host_heap.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/relocation.h"

// Just under the 32 MiB from which glibc always gives a block a mapping of its own.
enum { MOST_KEPT_BYTES = 31 << 20 };

// Once glibc has freed a mapped block, it keeps those up to that size. Unlike mallopt, this gives way to the user's
// settings.
static void have_malloc_keep_blocks(void) {
  void *volatile block = malloc(MOST_KEPT_BYTES);
  free(block);
}

// A prime, so that sizes which are multiples of a power of two spread over the table.
enum { REMEMBERED_SIZES = 61 };

static bool size_recurs(size_t bytes) {
  static atomic_size_t sizes[REMEMBERED_SIZES];
  return atomic_exchange(&sizes[bytes % REMEMBERED_SIZES], bytes) == bytes;
}

// A larger block is new memory each time, and huge pages take a five-hundredth of the faults. A size's first block
// gets none, since a virtual machine's unused huge pages are slow to touch, and that would delay a model's loading.
static int allocate_with_huge_pages(void **block, size_t alignment, size_t bytes) {
  int status = posix_memalign(block, alignment, bytes);
  if (status || bytes <= MOST_KEPT_BYTES || !size_recurs(bytes)) return status;
  size_t skipped = -(uintptr_t)*block % (size_t)sysconf(_SC_PAGESIZE);
  madvise((char *)*block + skipped, bytes - skipped, MADV_HUGEPAGE);
  return 0;
}

void host_heap_prepare(const void *plugin) {
  have_malloc_keep_blocks();
  error_destroy(relocation_redirect(plugin, "posix_memalign", (void (*)(void))allocate_with_huge_pages));
}
