// capture.h: runs a function on placeholders, and turns the ops that it records into a recording instead of a launch.
//
// torch.compile, export and offline compiles all start here. The caller makes a recorder, adds a placeholder for each
// argument, calls the function with the recorder in its scope, and finishes. Tensors from outside may be read, and are
// captured with the values that they have then. These functions take the device's lock.
#pragma once

#include "graph/capture/recording.h"
#include "lowering/composite.h"

// parent is the recorder in force, or NULL, and is destroyed later than the new one. A recording that will be called
// after that, as a compiled graph's is, takes no part in a graph's capture.
Recorder *recorder_create(Device *device, Recorder *parent, bool outlives_parent);
void recorder_destroy(Recorder *recorder);

// Whether the numbers of the ops that follow are constants of the program. At first they are.
void recorder_set_literal(Recorder *recorder, bool is_literal);

// A storage for a dense tensor that has no data. The caller destroys it.
MUST_USE Error *recorder_add_placeholder(Recorder *recorder, const View *view, Storage **out);
// The same, laid out as another storage is, so that any view of that one is a view of this one. Sets *view to the
// whole of it, valid while the recorder is.
MUST_USE Error *recorder_mirror(Recorder *recorder, Storage *like, Storage **out, const View **view);

// The scope's recorder yields what it takes to fill the result storages, and to make the changes that the function
// made to its placeholders' storages.
MUST_USE Error *recorder_finish(const Scope *scope, Storage *const *placeholders, int result_count,
                                Storage *const *results, CallOptions options, Recording **out);
// The same, for a caller that has the lock.
MUST_USE Error *recorder_make_recording(const Scope *scope, Storage *const *placeholders, int result_count,
                                        Storage *const *results, CallOptions options, Recording **out);
