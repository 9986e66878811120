// strict.h: a PJRT plugin that poses as a TPU. The CPU plugin does the work, and this holds the caller to the rules
// that a TPU enforces and the CPU forgives. Breaking one aborts the process, with the reason on stderr.
//
// Its memory is tiled and limited, and is freed only when the launches that use it end. Everything completes late, on
// another thread. It forbids a wrong struct size, an upload that lets the device alias host memory, lent memory that
// changes before its upload completes, transfers that race for host memory, a download that is not row-major, any use
// of a donated buffer or a destroyed handle, and a handle or a transfer that outlives the client.
//
//   STRICT_TPU_HOST_PLUGIN   the CPU plugin's file
//   STRICT_TPU_PLATFORM      another platform to pose as; with "cuda" it is an H100
//   STRICT_TPU_CHIP          the TPU to pose as: v5e, which is the default, v5p, v6e, v7, v8t or v8i
//   STRICT_TPU_HBM_BYTES     the device's memory, if not the chip's
//   STRICT_TPU_LATENCY_US    the least time from asking for something to its completion
//   STRICT_TPU_START_ERROR   a message with which creating a client fails, once
//   STRICT_TPU_REFUSES_LOADS 1 refuses every serialized executable
//   STRICT_TPU_REPORT        a file to which the client's start, and its end with the counts of calls, are appended
//   STRICT_TPU_SLICE_DEVICES the devices of its slice, each of which has a process
//   STRICT_TPU_HOSTS         how many machines those are spread over
//   STRICT_TPU_SLICES        how many slices they make, if not one
//   STRICT_TPU_PJRT_VERSION  its minor version, if not that of libtpu 0.0.55
//   STRICT_TPU_NO_SUBSLICES  1 refuses every box of chips
//   STRICT_TPU_SLICE_FOLDER  a folder that those processes share
//   STRICT_TPU_HANGS         1, whenever it is set, keeps launches with collectives from ever completing
#pragma once

#include <pjrt_c_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>

#include "pjrt/foreign_api.h"

extern const PJRT_Api *host;
// Guards every handle and count. It is never held across a wait or a callback.
extern pthread_mutex_t strict_mutex;

_Noreturn void violation(const char *rule);
#define RULE(condition, rule) ((condition) ? (void)0 : violation(rule))
#define SIZED(Type, pointer) RULE((pointer)->struct_size == Type##_STRUCT_SIZE, #Type " has the wrong struct_size")
// Calls the CPU plugin's PJRT_<Name> with arguments of our own.
#define HOST_CALL(Name, args) \
  adopt_error(((args)->struct_size = PJRT_##Name##_Args_STRUCT_SIZE, host->PJRT_##Name(args)))

int64_t setting(const char *variable, int64_t otherwise);
bool poses_as_gpu(void);
FILE *open_report(void);

// Chips (chips.c). The memory and the SparseCores are those of one device, and a word of memory counts in 4 bytes.
typedef struct {
  const char *version, *kind;
  int64_t memory;
  int devices_per_chip, sparse_cores, simd_width, word_size;
} Chip;
const Chip *posed_chip(void);
// The chips lie in two columns, and the devices of a chip follow each other in the client's list.
typedef struct {
  int64_t coords[3], core_on_chip;
} Position;
Position position_of(int place);

// Handles (handles.c). A closed one is never freed, so that any later use of it is caught.
typedef enum {
  HANDLE_ERROR = 1,
  HANDLE_EVENT,
  HANDLE_BUFFER,
  HANDLE_EXECUTABLE,
  HANDLE_BYTES,
  HANDLE_TOPOLOGY,
  HANDLE_KINDS
} HandleKind;
void *handle_open(HandleKind kind, size_t size);
void handle_check(const void *handle, HandleKind kind);
void handle_close(void *handle, HandleKind kind);
void handles_require_all_closed(void);
void handles_install(PJRT_Api *api);

struct PJRT_Error {
  HandleKind kind;
  PJRT_Error_Code code;
  char *message;
};
PJRT_Error *make_error(PJRT_Error_Code code, const char *message);
// Takes one of the CPU plugin's. NULL passes through.
PJRT_Error *adopt_error(PJRT_Error *error);

// Controls (controls.c). The first three are for tests.
int64_t strict_count(const char *name);
// Until the next call, nothing completes of the kinds that the text names: "launches", "uploads", "downloads", "sends".
void strict_hold(const char *kinds);
// It starts as usual. Then its completion fails, and so do its outputs.
void strict_fail_next_launch(void);
// A wait is a call of PJRT_Event_Await that blocks. A lent upload is one that may read host memory after its call.
typedef enum {
  COUNT_LAUNCHES,
  COUNT_UPLOADS,
  COUNT_LENT_UPLOADS,
  COUNT_DOWNLOADS,
  COUNT_WAITS,
  COUNT_UNFINISHED_TRANSFERS,
  COUNT_SENDS,
  COUNT_SUBSLICE_LOADS,
  COUNT_TUPLED_PROGRAMS,
  COUNT_SPARSE_CALLS,   // that have run, on each device of their program
  COUNT_TILED_BUFFERS,  // uploads and results whose layout was chosen
  COUNT_KINDS
} Count;
void count_add(Count count, int64_t change);
void counts_report(FILE *report);
bool launch_must_fail(void);

// Events (events.c) complete on a thread of ours, late. They do so in order, except that those which are held, or that
// depend on one that is, are overtaken. A launch depends on the launch before it.
typedef enum { WORK_OTHER = 0, WORK_LAUNCH = 1, WORK_LENT_UPLOAD = 2, WORK_DOWNLOAD = 4, WORK_SEND = 8 } Work;
// It runs just before the event completes. It is given the error of the host event or the dependency, and returns the
// event's.
typedef PJRT_Error *(*Finish)(PJRT_Error *error, void *context);
// The host event is taken. It, the dependency and finish may each be NULL.
PJRT_Event *event_after(Work work, PJRT_Event *host_event, const PJRT_Event *dependency, Finish finish, void *context);
// One that completes only when its maker calls the second function, which also closes it.
PJRT_Event *event_pending(void);
void event_complete(PJRT_Event *event);
// Of two events that may be NULL, the one that was created later.
const PJRT_Event *event_later(const PJRT_Event *x, const PJRT_Event *y);
void events_hold(unsigned kinds);
// No later event completes.
void events_stall(void);
void events_install(PJRT_Api *api);

// Buffers (buffers.c). The memory of one lasts until it is destroyed and the work that uses it has completed.
struct PJRT_Buffer {
  HandleKind kind;
  PJRT_Buffer *host;
  int64_t bytes;
  int users;
  bool is_donated;
  // The event that gives it its data, if that comes late. At most one is set.
  const PJRT_Event *upload, *launch;
  unsigned layout;  // 0 for the default one; see tilings.c
};
// These need the mutex.
PJRT_Error *memory_take(int64_t bytes);
void buffer_use(PJRT_Buffer *buffer);
void buffer_release(PJRT_Buffer *buffer);
// Its bytes must have been taken.
PJRT_Buffer *buffer_wrap(PJRT_Buffer *host_buffer, int64_t bytes);
const PJRT_Event *definition_of(const PJRT_Buffer *buffer);
int64_t element_bytes(PJRT_Buffer_Type type);
int64_t tiled_bytes(PJRT_Buffer_Type type, const int64_t *dims, size_t rank);
void buffers_install(PJRT_Api *api);

// Transfers (transfers.c).
void transfers_install(PJRT_Api *api);

// Devices and topologies (topology.c). A place is in the client's list of devices.
enum { MOST_DEVICES = 16 };
int slice_size(void);
int slice_own_place(void);
void require_own_device(const PJRT_Device *device);
// Checks the variables with which this process joins the slice.
void require_place_on_host(void);
// The chips that a program is compiled for: a box of them, or all zeros for the whole slice.
typedef struct {
  int32_t chips[3];
} Box;
Box box_of(const PJRT_TopologyDescription *topology);
// Of the device with that id, when the box lies at the origin; -1 if there is none.
int place_of(int id, Box box, const int32_t origin[3]);
void topology_install(PJRT_Api *api);

// Compile options (options.c).
typedef struct {
  int count, ids[MOST_DEVICES];  // any further ones are not kept, since such a program is never run
} Assignment;
// Checks them, and returns what the CPU plugin is to get in their place, which the caller frees.
char *options_for_host(const char *options, size_t *size, size_t parameter_count, bool communicates, Assignment *out);
int options_partition_count(const char *options, size_t size);

// The slice (slice.c).
typedef struct {
  uint64_t hash;  // of the program's text
  int count, places[MOST_DEVICES];
} Participants;
// Takes the CPU plugin's arguments for this device, and waits for all the others, unless they are to be left out.
void slice_execute(PJRT_LoadedExecutable_Execute_Args launch, const Participants *all, bool is_alone,
                   size_t output_count);
// No other device may launch anything afterwards.
void slice_leave(void);
void slice_require_whole(void);
// A file in the folder that the processes share. It appears whole, and reading waits for that.
void message_write(const char *name, const char *bytes, size_t count);
size_t message_read(const char *name, char **bytes);
// These act on the CPU plugin's buffers. The first returns the count of bytes, and the caller frees them.
size_t host_buffer_read(PJRT_Buffer *buffer, char **bytes);
PJRT_Buffer *host_buffer_like(PJRT_Buffer *like, const char *bytes, int device);
void host_buffer_destroy(PJRT_Buffer *buffer);

// Copies between processes (peer_copies.c).
void peer_copies_install(PJRT_Api *api);

// Programs (programs.c).
PJRT_Client *host_client(void);
// The buffers of this process all lie on number 0.
PJRT_Device *host_device(int number);
// Starts what an offline compile needs.
void host_client_prepare(void);
void programs_install(PJRT_Api *api);

// Mosaic kernels (kernels.c). The caller frees the text.
char *kernels_for_host(const char *code, size_t size);
// Gives the CPU plugin a function for a custom call.
void register_on_host(ForeignRegistration registration);

// Rewrites of programs (rewrites.c). One takes the text of a program for so many devices, and returns that or another.
typedef char *(*Rewrite)(char *text, int devices);
void rewrites_add(Rewrite rewrite);
// This and tilings_install wrap entry points that are there already.
void rewrites_install(PJRT_Api *api);

// The SparseCores (sparse_cores.c), and layouts that the caller chooses (tilings.c).
void sparse_cores_install(void);
void tilings_install(PJRT_Api *api);

// The profiler (profiler.c).
void profiler_install(PJRT_Api *api);
