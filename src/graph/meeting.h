// meeting.h: one launch of a program with collectives, from its cut until it has ended. Needs the graph's lock.
//
//   queued --open--> comparing --> running --close--> (on a TPU, in flight) --destroy
//                        \------------\--> in doubt --the watcher's verdict--> failed
//
// On the host every meeting compares programs, since Gloo would abort or give wrong values on a mismatch, and runs to
// its end before the next launch starts, since the host plugin keeps no order between independent programs.
#pragma once

#include "graph/program.h"

typedef struct Meeting Meeting;

// Called for each new group.
MUST_USE Error *meetings_prepare(void);

// The numbers are the launch's.
MUST_USE Error *meeting_create(Program *program, const Number *numbers, Meeting **out);
void meeting_destroy(Meeting *meeting);
// Whether opening or closing it waits for other processes, which no user's thread should. Both release the lock then.
bool meeting_blocks(const Meeting *meeting);
// Before the program is run.
MUST_USE Error *meeting_open(Meeting *meeting);
// Afterwards. The error, which this takes, is what kept the program from starting; otherwise it has a completion.
MUST_USE Error *meeting_close(Meeting *meeting, Error *error, Completion *completion);

// For collectives that this process will not take part in after all.
void meetings_forfeit(const Block *block, const Error *reason);
