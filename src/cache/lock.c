#include "cache/lock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { FIRST_PAUSE_MICROSECONDS = 250, LONGEST_PAUSE_MICROSECONDS = 20000 };

static struct flock lock_on(int64_t byte, short type) {
  return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

// By Ctrl-Z or in a debugger, and so perhaps for hours.
static bool holder_is_suspended(int file, int64_t byte) {
  struct flock holder = lock_on(byte, F_WRLCK);
  if (fcntl(file, F_GETLK, &holder) != 0 || holder.l_type == F_UNLCK) return false;
  char path[32], line[256];
  snprintf(path, sizeof path, "/proc/%d/stat", holder.l_pid);
  FILE *status = fopen(path, "re");
  if (!status) return false;
  // The line reads "pid (name) state ...".
  const char *name_end = fgets(line, sizeof line, status) ? strrchr(line, ')') : NULL;
  fclose(status);
  return name_end && strncasecmp(name_end, ") T", 3) == 0;
}

void lock_acquire(int file, int64_t byte, double seconds, const atomic_bool *interrupted) {
  // A blocking request could not be given up, and the kernel mistakes two threaded processes for a deadlock.
  double end = clock_seconds() + seconds;
  struct flock wanted = lock_on(byte, F_WRLCK);
  for (unsigned pause = FIRST_PAUSE_MICROSECONDS;; pause = MIN(2 * pause, LONGEST_PAUSE_MICROSECONDS)) {
    if (fcntl(file, F_SETLK, &wanted) == 0 || (errno != EAGAIN && errno != EACCES)) return;
    if ((interrupted && *interrupted) || clock_seconds() > end || holder_is_suspended(file, byte)) return;
    usleep(pause);
  }
}

void lock_release(int file, int64_t byte) {
  struct flock unlock = lock_on(byte, F_UNLCK);
  fcntl(file, F_SETLK, &unlock);
}
