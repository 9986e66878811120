#include "cache/remote.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/child.h"
#include "base/clock.h"
#include "base/warning.h"

// The worker keeps far shorter limits on the store. These are for a worker that has itself stopped responding.
enum { SEND_SECONDS = 10, FETCH_SECONDS = 600, FLUSH_SECONDS = 120 };
enum { POLL_MILLISECONDS = 50 };

static Child worker;
static pid_t owner;  // the process that started the worker; zero if there is none
static atomic_bool usable, warned;

void remote_warn(Error *trouble) {
  if (trouble)
    warn_once(&warned,
              "the compilation cache in TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT: %s. Programs are compiled anew where "
              "it fails.",
              trouble->message);
  error_destroy(trouble);
}

static void give_up(void) {
  usable = false;
  Text output = {0};
  child_read_output(&worker, &output);
  while (output.length && output.data[output.length - 1] == '\n') output.data[--output.length] = '\0';
  const char *line_break = strrchr(output.data, '\n');
  remote_warn(error_create(ERR_RUNTIME, "its worker stopped responding%s%s", output.length ? ": " : "",
                           line_break ? line_break + 1 : output.data));
  text_destroy(&output);
}

static void relay_complaint(void) {
  char complaint[1024];
  ssize_t length = recv(worker.socket, complaint, sizeof complaint, MSG_DONTWAIT);
  if (length > 0) remote_warn(error_create(ERR_RUNTIME, "%.*s", (int)length, complaint));
}

void remote_start(const char *const *worker_argv) {
  warned = false;
  Error *error = child_start(worker_argv, (const char *const *)environ, SOCK_SEQPACKET, &worker);
  if (error) {
    remote_warn(error);
    return;
  }
  setsockopt(worker.socket, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = SEND_SECONDS}, sizeof(struct timeval));
  owner = getpid();
  usable = true;
}

void remote_stop(void) {
  if (owner != getpid()) return;
  if (usable && child_has_hung_up(&worker, 0)) give_up();
  shutdown(worker.socket, SHUT_WR);
  if (usable && !child_has_hung_up(&worker, FLUSH_SECONDS)) give_up();
  relay_complaint();
  usable = false;
  owner = 0;
  child_stop(&worker, NULL);
}

// Passes the descriptor along with the request, unless it is negative.
static bool send_request(const char *verb, EntryId id, int descriptor) {
  if (!usable) return false;
  // A folder for each compiler keeps the worker's listing of the store short.
  char request[128];
  int length = snprintf(request, sizeof request, "%s %016" PRIx64 " %s", verb, id.compiler.low, entry_name(id).text);
  struct msghdr message = {.msg_iov = &(struct iovec){request, (size_t)length}, .msg_iovlen = 1};
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptor)] = {0};
  if (descriptor >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof descriptor), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  bool sent = sendmsg(worker.socket, &message, MSG_NOSIGNAL) == length;
  relay_complaint();
  if (!sent) give_up();
  return sent;
}

static bool receive_to_end(int socket, const atomic_bool *interrupted, Text *bytes) {
  char piece[1 << 16];
  for (double end = clock_seconds() + FETCH_SECONDS; clock_seconds() < end;) {
    if (*interrupted || !usable) return false;
    if (poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, POLL_MILLISECONDS) <= 0) continue;
    ssize_t count = recv(socket, piece, sizeof piece, 0);
    if (count <= 0) return count == 0;
    text_append_bytes(bytes, piece, (size_t)count);
  }
  give_up();
  return false;
}

bool remote_fetch(EntryId id, const atomic_bool *interrupted, Text *entry) {
  // Each fetch has a socket of its own for the answer, so that they overlap without a lock.
  int ends[2];
  if (!usable || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return false;
  bool sent = send_request("fetch", id, ends[1]);
  close(ends[1]);
  bool received = sent && receive_to_end(ends[0], interrupted, entry);
  close(ends[0]);
  relay_complaint();
  return received && entry->length > 0;
}

void remote_upload(EntryId id) { send_request("upload", id, -1); }

void remote_offer(EntryId id) { send_request("offer", id, -1); }
