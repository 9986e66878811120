#include "cache/settings.h"

#include "cache/disk.h"
#include "cache/remote.h"

Error *cache_configure(const char *directory, int64_t max_bytes, const char *const *remote_worker_argv) {
  if (max_bytes < 0) return error_create(ERR_VALUE, "the cache's size limit cannot be negative");
  remote_stop();
  disk_close();
  if (directory) disk_open(directory, max_bytes);
  if (disk_is_on() && remote_worker_argv) remote_start(remote_worker_argv);
  return NULL;
}
