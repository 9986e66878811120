#include "base/clock.h"

#include <time.h>

double clock_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds) {
  double end = clock_seconds() + seconds;
  struct timespec deadline = {.tv_sec = (time_t)end};
  deadline.tv_nsec = (long)(1e9 * (end - (double)deadline.tv_sec));
  return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &deadline) == 0;
}
