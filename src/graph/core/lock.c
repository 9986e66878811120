#include "graph/core/lock.h"

#include <sched.h>

#include "base/clock.h"
#include "graph/core/storage.h"

// Waking a thread takes about as long as a small program runs, so a wait first polls for this long.
#define POLL_SECONDS 200e-6

// This counts the forks that lie between the first process and this one.
static atomic_int fork_count;

static void count_fork(void) { atomic_fetch_add(&fork_count, 1); }

static void watch_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

void device_lock_init(Device *device) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  device->earlier_forks = atomic_load(&fork_count);
  pthread_mutex_init(&device->lock, NULL);
  pthread_mutex_init(&device->signal_mutex, NULL);
  pthread_cond_init(&device->signalled, NULL);
}

void device_lock_destroy(Device *device) {
  pthread_cond_destroy(&device->signalled);
  pthread_mutex_destroy(&device->signal_mutex);
  pthread_mutex_destroy(&device->lock);
}

bool device_is_forked(const Device *device) { return atomic_load(&fork_count) != device->earlier_forks; }

void device_lock(Device *device) {
  pthread_mutex_lock(&device->lock);
  storages_free_destroyed(device);
}

bool device_try_lock(Device *device) { return !device_is_forked(device) && pthread_mutex_trylock(&device->lock) == 0; }

void device_unlock(Device *device) { pthread_mutex_unlock(&device->lock); }

void device_begin_transfer(Device *device) {
  device->transfers++;
  device_unlock(device);
}

void device_end_transfer(Device *device) {
  device_lock(device);
  device->transfers--;
}

void device_sleep(Device *device, pthread_cond_t *condition, double seconds) {
  clock_wait(condition, &device->lock, seconds);
}

void device_signal(Device *device) {
  if (!atomic_load(&device->waiter_count)) return;
  pthread_mutex_lock(&device->signal_mutex);
  atomic_fetch_add(&device->signal_count, 1);
  pthread_cond_broadcast(&device->signalled);
  pthread_mutex_unlock(&device->signal_mutex);
}

void device_sleep_unless_signalled(Device *device, unsigned seen, double seconds) {
  for (double end = clock_seconds() + POLL_SECONDS; clock_seconds() < end; sched_yield())
    if (atomic_load(&device->signal_count) != seen) return;
  pthread_mutex_lock(&device->signal_mutex);
  if (atomic_load(&device->signal_count) == seen) clock_wait(&device->signalled, &device->signal_mutex, seconds);
  pthread_mutex_unlock(&device->signal_mutex);
}
