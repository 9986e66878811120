// runner.h: starts the queue's launches, in order, each as soon as it can.
//
// There is no thread that owns the queue. Whichever thread finds the oldest launch ready starts it: the one that cut
// it, or the one that compiled it. So a small op costs no switch of threads. A launch is left to the launch thread
// only if it must wait for other processes, has waited for a transfer, or would hold Python up. These functions may
// release the lock.
#pragma once

#include "graph/core/scope.h"

// Does nothing if another thread is at it.
void queue_run(Device *device);
// The same, for a thread that has more to do than wait.
void queue_run_ahead(Device *device);
// For when a transfer has started or finished: lets go what was waiting for that.
void queue_note_transfer(Device *device);
