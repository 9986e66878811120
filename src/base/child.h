// child.h: a helper process that we talk to over a socket, which is its standard input.
//
// It runs in a session of its own with SIGINT blocked, so that the user's Ctrl-C reaches only us. What it prints is
// kept in memory and never shown unless it fails. It is expected to exit when we do. Not thread-safe.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"
#include "base/text.h"

typedef struct {
  pid_t pid;
  int socket;
  int output;
} Child;

// argv and environment end with NULL. socket_type is SOCK_STREAM or SOCK_SEQPACKET.
MUST_USE Error *child_start(const char *const *argv, const char *const *environment, int socket_type, Child *child);
// Waits at most that long for the child to close its end of the socket, as it does by exiting.
bool child_has_hung_up(const Child *child, double seconds);
// Appends the last of what the child has printed.
void child_read_output(const Child *child, Text *output);
// Kills the child and releases it. Unless ending is NULL, appends how it ended: "exited with status 1".
void child_stop(Child *child, Text *ending);
