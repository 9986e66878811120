// rehearsal.h: the programs that a compiled graph's first call would have a chip compile, for warming its cache.
//
// A program depends on the order of its inputs' dimensions, which earlier calls have decided. So the recorder keeps,
// for each storage, a value without data that has the shape which its buffer would have by now.
#pragma once

#include "graph/capture/recording.h"

typedef VECTOR(Text) Texts;

// For a call that has just been recorded, with these results. Appends the text of each program. The target is named as
// for recording_print. This takes the device's lock.
MUST_USE Error *recording_rehearse(const Scope *scope, const Recording *recording, const Tensor *arguments,
                                   Storage *const *results, const char *target, Texts *texts);
