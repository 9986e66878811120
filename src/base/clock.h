// clock.h: monotonic time, and waits bounded by it.
#pragma once

#include <pthread.h>
#include <stdbool.h>

double clock_seconds(void);

// pthread_cond_wait for at most that long, on the monotonic clock. False if the time ran out.
bool clock_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, double seconds);
