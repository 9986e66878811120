#include "base/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { TAIL_BYTES = 1 << 15 };

// In a process whose standard streams are closed, a new descriptor takes the place of one.
static int above_standard_streams(int file) {
  if (file < 0 || file > STDERR_FILENO) return file;
  int moved = fcntl(file, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(file);
  return moved;
}

// Returns an errno value.
static int spawn(const char *const *argv, const char *const *environment, int input, Child *child) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, child->output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, child->output, STDERR_FILENO);

  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGINT);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);

  int failure =
      posix_spawn(&child->pid, argv[0], &actions, &attributes, (char *const *)argv, (char *const *)environment);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return failure;
}

Error *child_start(const char *const *argv, const char *const *environment, int socket_type, Child *child) {
  int ends[2];
  if (socketpair(AF_UNIX, socket_type | SOCK_CLOEXEC, 0, ends) != 0)
    return error_create(ERR_RUNTIME, "cannot start %s: %s", argv[0], strerror(errno));
  int input = above_standard_streams(ends[1]);
  child->socket = above_standard_streams(ends[0]);
  child->output = above_standard_streams(memfd_create("systolic-child-output", MFD_CLOEXEC));
  int failure = input < 0 || child->socket < 0 || child->output < 0 ? errno : spawn(argv, environment, input, child);
  if (input >= 0) close(input);
  if (!failure) return NULL;
  if (child->socket >= 0) close(child->socket);
  if (child->output >= 0) close(child->output);
  return error_create(ERR_RUNTIME, "cannot start %s: %s", argv[0], strerror(failure));
}

bool child_has_hung_up(const Child *child, double seconds) {
  double end = clock_seconds() + seconds;
  struct pollfd watch = {.fd = child->socket, .events = POLLRDHUP};
  int ready;
  do {
    ready = poll(&watch, 1, (int)(1e3 * MAX(0, end - clock_seconds())));
  } while (ready < 0 && errno == EINTR);
  return ready != 0;
}

void child_read_output(const Child *child, Text *output) {
  char tail[TAIL_BYTES];
  struct stat status;
  if (fstat(child->output, &status) != 0) return;
  ssize_t count = pread(child->output, tail, sizeof tail, MAX(0, status.st_size - TAIL_BYTES));
  text_append_bytes(output, tail, (size_t)MAX(count, 0));
}

void child_stop(Child *child, Text *ending) {
  // If the application has reaped the child for us, its pid may be another process's by now.
  int status = 0;
  pid_t reaped = waitpid(child->pid, &status, WNOHANG);
  if (reaped == 0) {
    kill(child->pid, SIGKILL);
    do {
      reaped = waitpid(child->pid, &status, 0);
    } while (reaped < 0 && errno == EINTR);
  }
  if (ending) {
    if (reaped < 0)
      text_append(ending, "ended");
    else if (WIFSIGNALED(status))
      text_format(ending, "ended by signal %d (%s)", WTERMSIG(status), strsignal(WTERMSIG(status)));
    else
      text_format(ending, "exited with status %d", WEXITSTATUS(status));
  }
  close(child->socket);
  close(child->output);
  *child = (Child){0};
}
