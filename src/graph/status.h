// status.h: the status words of launches, which tell of indices that were out of range. Needs the graph's lock.
#pragma once

#include "graph/program.h"

// Takes the buffer. May release the lock meanwhile.
void status_add(DeviceBuffer *word, Program *program);
// Reads all the words, releasing the lock meanwhile. Raises the first failed check, and forgets the others.
MUST_USE Error *status_drain(void);
// Forgets the unread words.
void status_discard(void);
