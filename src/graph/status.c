#include "graph/status.h"

#include "graph/queue.h"
#include "graph/state.h"

// Beyond this the oldest word is read at once. Its launch ended long ago, so that adds no wait.
enum { MOST_UNREAD = 1024 };

typedef struct Status {
  DeviceBuffer *word;
  Program *program;
  struct Status *next;
} Status;

static Status *oldest, *newest;
static int unread;
static Error *first_error;

static bool buffer_has_failed(DeviceBuffer *buffer) {
  Completion *completion = NULL;
  error_destroy(buffer_completion(buffer, &completion));
  Error *error = completion ? completion_result(completion) : NULL;
  bool has_failed = error;
  error_destroy(error);
  completion_destroy(completion);
  return has_failed;
}

static void read_oldest(void) {
  Status *status = oldest;
  oldest = status->next;
  unread--;
  int32_t word = 0;
  graph_begin_transfer();
  Error *unreadable = buffer_download(status->word, 0, &word, sizeof word);
  // If the launch itself failed, its outputs say so.
  if (unreadable && buffer_has_failed(status->word)) {
    error_destroy(unreadable);
    unreadable = NULL;
  }
  buffer_destroy(status->word);
  graph_end_transfer();
  if (first_error)
    error_destroy(unreadable);
  else
    first_error = error_prefix(unreadable, "cannot tell whether the indices of %s were in range", status->program->ops);
  if (word > 0 && word <= status->program->check_count && !first_error) {
    const Check *check = &status->program->checks[word - 1];
    first_error =
        error_create(check->kind,
                     "%s. The device found this after the call had returned; set TORCH_TPU_LAUNCH_BLOCKING=1 to "
                     "have it raised at the call",
                     check->message);
  }
  program_release(status->program);
  free(status);
}

void status_add(DeviceBuffer *word, Program *program) {
  Status *status = mem_copy(&(Status){word, program_retain(program)}, sizeof(Status));
  *(oldest ? &newest->next : &oldest) = status;
  newest = status;
  if (++unread > MOST_UNREAD) read_oldest();
}

Error *status_drain(void) {
  for (int count = unread; count > 0 && oldest; count--) {
    // A download could not be interrupted, were its launch behind a collective that never ends.
    TRY(queue_wait_for_buffer(oldest->word));
    if (oldest) read_oldest();
  }
  Error *error = first_error;
  first_error = NULL;
  return error;
}

void status_discard(void) {
  for (Status *status; (status = oldest); unread--) {
    oldest = status->next;
    buffer_destroy(status->word);
    program_release(status->program);
    free(status);
  }
}
