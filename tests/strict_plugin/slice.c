// slice.c: posing as one device of a slice, whose other devices belong to other processes.
//
// The CPU plugin has collectives only among the devices of one client. So each process has a client with all of the
// slice's devices, gets its peers' arguments through files, runs the program on every device, and keeps its own
// results.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "strict.h"

enum { POLL_MICROSECONDS = 200, PATH_BYTES = 4096 };

int slice_size(void) { return (int)setting("STRICT_TPU_SLICE_DEVICES", 1); }

// Backwards, since a rank need not equal its device's place.
int slice_own_place(void) {
  // The variable is set only while the client starts.
  static int place = -1;
  if (place < 0) place = slice_size() - 1 - (int)setting("CLOUD_TPU_TASK_ID", slice_size() - 1);
  return place;
}

Peers slice_peers(const char *text, size_t length) {
  Peers peers = {0};
  static const char key[] = "replica_groups = dense<[";
  for (const char *at = text; (at = memmem(at, length - (size_t)(at - text), key, strlen(key)));) {
    uint64_t row = 0;
    for (at += strlen(key); *at != '>'; at++) {
      if (*at >= '0' && *at <= '9') row |= 1ULL << strtol(at, (char **)&at, 10) % MOST_DEVICES;
      if (*at != ']') continue;
      // With several kinds of group, a peer's results depend on its own peers.
      for (int d = 0; d < MOST_DEVICES; d++)
        if (row >> d & 1) peers.of[d] = peers.of[d] && peers.of[d] != row ? ~0ULL : row;
      row = 0;
    }
  }
  // Within a mesh, the partitioner may add any collective.
  static const char mesh[] = "sdy.manual_computation";
  if (memmem(text, length, mesh, strlen(mesh))) memset(&peers, 0xff, sizeof peers);
  return peers;
}

// The next message from one device to another.
static void name_message(int from, int to, char path[PATH_BYTES]) {
  static int counts[MOST_DEVICES][MOST_DEVICES];
  snprintf(path, PATH_BYTES, "%s/%d-%d-%d", getenv("STRICT_TPU_SLICE_FOLDER"), from, to, counts[from][to]++);
}

static void await(PJRT_Event *event) {
  PJRT_Event_Await_Args wait = {.event = event};
  RULE(!HOST_CALL(Event_Await, &wait), "the CPU plugin lost a copy");
}

// Returns the count of bytes. The caller frees them.
static size_t read_buffer(PJRT_Buffer *buffer, char **bytes) {
  PJRT_Buffer_ToHostBuffer_Args copy = {.src = buffer};
  RULE(!HOST_CALL(Buffer_ToHostBuffer, &copy), "the CPU plugin lost a size");
  copy.dst = *bytes = malloc(copy.dst_size + 1);
  RULE(!HOST_CALL(Buffer_ToHostBuffer, &copy), "the CPU plugin refused a download");
  await(copy.event);
  return copy.dst_size;
}

static PJRT_Buffer *buffer_like(PJRT_Buffer *like, const char *bytes, PJRT_Device *device) {
  PJRT_Buffer_Dimensions_Args shape = {.buffer = like};
  PJRT_Buffer_ElementType_Args type = {.buffer = like};
  RULE(!HOST_CALL(Buffer_Dimensions, &shape) && !HOST_CALL(Buffer_ElementType, &type), "the CPU plugin lost a shape");
  PJRT_Client_BufferFromHostBuffer_Args upload = {.client = host_client(),
                                                  .data = bytes,
                                                  .type = type.type,
                                                  .dims = shape.dims,
                                                  .num_dims = shape.num_dims,
                                                  .device = device};
  RULE(!HOST_CALL(Client_BufferFromHostBuffer, &upload), "the CPU plugin refused an upload");
  return upload.buffer;
}

static void send_arguments(int to, size_t count, char *const *bytes, const size_t *sizes) {
  char path[PATH_BYTES], partial[PATH_BYTES + 1];
  name_message(slice_own_place(), to, path);
  snprintf(partial, sizeof partial, "%s~", path);
  FILE *file = fopen(partial, "wbe");
  RULE(file, "STRICT_TPU_SLICE_FOLDER cannot be written");
  for (size_t i = 0; i < count; i++) fwrite(bytes[i], 1, sizes[i], file);
  RULE(fclose(file) == 0 && rename(partial, path) == 0, "STRICT_TPU_SLICE_FOLDER cannot be written");
}

static void receive_arguments(int from, size_t count, char *const *bytes, const size_t *sizes) {
  char path[PATH_BYTES];
  name_message(from, slice_own_place(), path);
  int file;
  while ((file = open(path, O_RDONLY | O_CLOEXEC)) < 0) usleep(POLL_MICROSECONDS);
  for (size_t i = 0; i < count; i++)
    RULE(read(file, bytes[i], sizes[i]) == (ssize_t)sizes[i], "the devices were given different programs");
  RULE(read(file, path, 1) == 0, "the devices were given different programs");
  close(file);
}

static void destroy_buffers(PJRT_Buffer **buffers, size_t count) {
  for (size_t i = 0; i < count; i++) {
    PJRT_Buffer_Destroy_Args destroy = {.buffer = buffers[i]};
    RULE(!HOST_CALL(Buffer_Destroy, &destroy), "the CPU plugin kept a buffer");
  }
  free(buffers);
}

void slice_execute(PJRT_LoadedExecutable_Execute_Args launch, uint64_t peers, size_t output_count) {
  int size = slice_size(), own = slice_own_place();
  RULE(size <= MOST_DEVICES, "a slice that runs programs is too large");
  PJRT_Client_Devices_Args all = {.client = host_client()};
  RULE(!HOST_CALL(Client_Devices, &all), "the CPU plugin lost its devices");
  PJRT_Buffer *const *given = launch.argument_lists[0];
  size_t count = launch.num_args, *sizes = calloc(count + 1, sizeof *sizes);
  char **bytes = calloc(count + 1, sizeof *bytes);
  for (size_t i = 0; i < count; i++) sizes[i] = read_buffer(given[i], &bytes[i]);
  peers &= ~(1ULL << own);
  for (int d = 0; d < size; d++)
    if (peers >> d & 1) send_arguments(d, count, bytes, sizes);

  // A device of a sibling group gets any arguments, since its results matter to nobody here.
  PJRT_Buffer **arguments[MOST_DEVICES], **results[MOST_DEVICES];
  PJRT_Event *events[MOST_DEVICES], **done = launch.device_complete_events;
  for (int d = 0; d < size; d++) {
    if (peers >> d & 1) receive_arguments(d, count, bytes, sizes);
    arguments[d] = d == own ? (PJRT_Buffer **)given : calloc(count + 1, sizeof(PJRT_Buffer *));
    results[d] = d == own ? launch.output_lists[0] : calloc(output_count + 1, sizeof(PJRT_Buffer *));
    for (size_t i = 0; d != own && i < count; i++) arguments[d][i] = buffer_like(given[i], bytes[i], all.devices[d]);
  }
  launch.num_devices = (size_t)size;
  launch.argument_lists = (PJRT_Buffer *const *const *)arguments;
  launch.output_lists = results;
  launch.device_complete_events = events;
  RULE(!HOST_CALL(LoadedExecutable_Execute, &launch), "the CPU plugin refused a launch on the whole slice");
  for (int d = 0; d < size; d++) {
    await(events[d]);
    if (d == own) continue;
    destroy_buffers(arguments[d], count);
    destroy_buffers(results[d], output_count);
  }
  *done = events[own];
  for (size_t i = 0; i < count; i++) free(bytes[i]);
  free(bytes);
  free(sizes);
}
