// distributed.h: process groups, their collectives, and the watch that is kept on them. Callable from any thread.
//
// A collective is a node that runs whether or not its result is used, in the order of recording. It is a program of its
// own unless the scope fuses it. The launch of a program with collectives is a meeting of its groups' members, who must
// all bring the same program. A meeting that fails breaks its groups for good, since their members are out of step.
#pragma once

#include "base/hash.h"
#include "graph/graph.h"
#include "ops/collective.h"

// How the members' hosts reach each other. Its functions are called with no lock held, but for the last two.
typedef struct {
  void *context;
  // Sends a fingerprint to each other member, and waits for theirs.
  Error *(*compare)(void *context, Fingerprint own, double timeout, bool *all_agree);
  // Runs a collective on host memory.
  Error *(*exchange)(void *context, const Collective *collective, const void *input, void *output, double timeout);
  // Makes those two fail, now and from now on.
  void (*interrupt)(void *context);
  void (*release)(void *context);
} Transport;

typedef struct {
  int rank;
  ReplicaGroups replicas;
  Transport transport;   // all zeros for a group whose collectives are only ever recorded
  bool compares_always;  // otherwise a TPU compares only programs that are new to the group
} GroupSettings;

// Takes the transport, even on failure. Ids start at 1, and are never used again.
MUST_USE Error *group_create(const GroupSettings *settings, int64_t *id);
// Raises unless the group can be used.
MUST_USE Error *group_check(int64_t id);
// Its launches that are queued still run.
void group_destroy(int64_t id);
// False once it has been destroyed and its launches have ended.
bool group_is_in_use(int64_t id);
// Fails what is queued for the group, and all that is asked of it later.
void group_break(int64_t id, const char *reason);

typedef struct {
  CollectiveOp op;
  int64_t group;
  double timeout;  // seconds
  int root;        // -1 if the op has none
  bool reduces, averages;
  ReduceKind reduction;
} CollectiveCall;

// The output has the input's dtype. It ends with graph_end_op, as any op does.
MUST_USE Error *graph_communicate(const Scope *scope, const CollectiveCall *call, const Tensor *input,
                                  const Tensor *output);

// Waits until every meeting has ended, and raises a failure that has not been raised.
MUST_USE Error *meetings_wait(void);

// The watcher is a thread of the caller's, which finds out why a meeting is late or has gone wrong.

typedef struct {
  int64_t group;
  int64_t sequence;  // counts the group's meetings, from 1
} Seat;

typedef struct {
  int64_t id, program;
  Fingerprint fingerprint;
  VECTOR(Seat) seats;
  double waited, timeout;
  char *summary;  // of its collectives
  char *trouble;  // the transport's error, or NULL
} MeetingReport;

// Without a watcher, a meeting ends with the transport's own error.
void meetings_set_watched(bool watches);
// Waits at most that long for the oldest meeting to be in doubt. On true, the caller destroys the report.
bool meeting_in_doubt(double seconds, MeetingReport *out);
void meeting_report_destroy(MeetingReport *report);
// Does nothing if the meeting is over.
void meeting_fail(int64_t id, const char *message);
