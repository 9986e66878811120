// lock.h: locks between processes, each on one byte of a shared file.
//
// These are POSIX record locks. The kernel drops them when their process dies, a forked child does not inherit them,
// and any number fit in one file, so there is nothing to clean up. They do not keep a process's own threads apart.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// Waits for the lock, but goes on without it after that many seconds, if its holder is suspended, if the file takes no
// locks, or once *interrupted is set. That flag may be NULL.
void lock_acquire(int file, int64_t byte, double seconds, const atomic_bool *interrupted);
// Harmless if the lock was not had.
void lock_release(int file, int64_t byte);
