#include "cache/quota.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "cache/entry.h"

enum { BLOCK_BYTES = 4096 };

typedef struct {
  char *name;
  int64_t bytes;
  double last_used;
} File;

typedef VECTOR(File) Files;

static int64_t space_taken(int64_t bytes) { return (bytes + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES; }

static int oldest_first(const void *x, const void *y) {
  double first = ((const File *)x)->last_used, second = ((const File *)y)->last_used;
  return (first > second) - (first < second);
}

// Only files with our names: the directory is the user's choice, and may hold others.
static Files list_entries(int directory) {
  Files files = {0};
  DIR *listing = fdopendir(openat(directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!listing) return files;
  for (const struct dirent *found; (found = readdir(listing));) {
    struct stat status;
    if (!entry_name_matches(found->d_name, "") && !entry_name_matches(found->d_name, UNFINISHED_SUFFIX)) continue;
    if (fstatat(directory, found->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    double last_used = (double)status.st_mtim.tv_sec + 1e-9 * (double)status.st_mtim.tv_nsec;
    VECTOR_PUSH(files, (File){mem_copy_string(found->d_name), space_taken(status.st_size), last_used});
  }
  closedir(listing);
  return files;
}

// Returns the bytes that remain.
static int64_t evict(int directory, int64_t room) {
  Files files = list_entries(directory);
  int64_t total = 0;
  for (int i = 0; i < files.count; i++) total += files.items[i].bytes;
  if (total > room) {
    // Freeing a fifth more spares the next writes a listing each.
    qsort(files.items, (size_t)files.count, sizeof(File), oldest_first);
    for (int i = 0; i < files.count && total > room - room / 5; i++)
      if (unlinkat(directory, files.items[i].name, 0) == 0) total -= files.items[i].bytes;
  }
  for (int i = 0; i < files.count; i++) free(files.items[i].name);
  VECTOR_FREE(files);
  return total;
}

bool quota_reserve(int directory, int total_file, int64_t max_bytes, int64_t file_bytes) {
  int64_t room = max_bytes - space_taken(file_bytes), total;
  if (room < 0) return false;
  bool known = pread(total_file, &total, sizeof total, 0) == sizeof total && total > 0;
  if (!known || total > room) total = evict(directory, room);
  total += space_taken(file_bytes);
  // If this fails the total stays unknown, and the next write lists the directory again.
  return pwrite(total_file, &total, sizeof total, 0) == sizeof total || total <= max_bytes;
}
