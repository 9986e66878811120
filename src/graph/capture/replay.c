#include "graph/capture/replay.h"

#include "graph/capture/capture.h"
#include "graph/capture/recording_data.h"
#include "graph/core/placeholder.h"
#include "graph/distributed/group.h"
#include "graph/eager/record.h"
#include "graph/exec/enter.h"

typedef VECTOR(Storage *) Storages;

struct CapturedGraph {
  Device *device;
  Recording *recording;
  VECTOR(Tensor) arguments;  // one for each parameter of the recording
  Storages results;          // likewise; NULL for one that is dropped
  bool has_chosen_results;
};

Recorder *capture_begin(Device *device) {
  Recorder *recorder = recorder_create(device, NULL, true);
  recorder->borrower = recorder;
  // A graph may come to hold collectives, and all ranks must then have one program, whatever numbers each passes.
  device_lock(device);
  recorder->takes_literals = !groups_version(device);
  device_unlock(device);
  return recorder;
}

// Returns the written storages that the capture has made. The caller becomes one of their owners.
static Storages own_results(const Recorder *recorder) {
  Device *device = recorder->device;
  int64_t mark = ++device->last_mark;
  for (int i = 0; i < recorder->borrowed.count; i++) recorder->borrowed.items[i].storage->mark = mark;
  Storages made = {0};
  for (Storage *storage = storages_next(device, NULL); storage; storage = storages_next(device, storage)) {
    if (storage->recorder != recorder->id || storage->mark == mark || !storage->value) continue;
    storage->other_owners++;
    VECTOR_PUSH(made, storage);
  }
  return made;
}

// Afterwards no storage belongs to the recorder.
static void leave_storages(Recorder *recorder) {
  Device *device = recorder->device;
  recorder_give_back(recorder);
  for (Storage *storage = storages_next(device, NULL); storage; storage = storages_next(device, storage)) {
    if (storage->recorder != recorder->id) continue;
    if (storage->value) storage_set(storage, NULL, geometry_retain(storage->geometry));
    storage->recorder = 0;
  }
}

void capture_abandon(Recorder *recorder) {
  if (device_is_forked(recorder->device)) return;
  device_lock(recorder->device);
  leave_storages(recorder);
  for (int i = 0; i < recorder->borrowed.count; i++) storage_free(recorder->borrowed.items[i].storage);
  device_unlock(recorder->device);
  recorder_destroy(recorder);
}

static Error *finish(const Scope *scope, CapturedGraph *graph) {
  const Recorder *recorder = scope->recorder;
  Storages borrowed = {0};
  for (int i = 0; i < recorder->borrowed.count; i++) VECTOR_PUSH(borrowed, recorder->borrowed.items[i].storage);
  graph->results = own_results(recorder);
  Error *error = recorder_make_recording(scope, borrowed.items, graph->results.count, graph->results.items,
                                         (CallOptions){0}, &graph->recording);
  for (int i = 0; !error && i < borrowed.count; i++) {
    borrowed.items[i]->other_owners++;
    VECTOR_PUSH(graph->arguments, (Tensor){borrowed.items[i], *recording_parameter(graph->recording, i)});
  }
  VECTOR_FREE(borrowed);
  return error;
}

Error *capture_end(const Scope *scope, CapturedGraph **out) {
  CapturedGraph *graph = mem_copy(&(CapturedGraph){scope->device}, sizeof *graph);
  Error *error = device_enter(scope->device);
  if (!error) {
    error = finish(scope, graph);
    device_unlock(scope->device);
  }
  capture_abandon(scope->recorder);
  if (error) captured_graph_destroy(graph);
  *out = error ? NULL : graph;
  return error;
}

void captured_graph_destroy(CapturedGraph *graph) {
  if (device_is_forked(graph->device)) return;
  device_lock(graph->device);
  for (int i = 0; i < graph->arguments.count; i++) storage_free(graph->arguments.items[i].storage);
  for (int i = 0; i < graph->results.count; i++)
    if (graph->results.items[i]) storage_free(graph->results.items[i]);
  if (graph->recording) recording_free(graph->recording);
  device_unlock(graph->device);
  VECTOR_FREE(graph->arguments);
  VECTOR_FREE(graph->results);
  free(graph);
}

const Recording *captured_graph_recording(const CapturedGraph *graph) { return graph->recording; }

// A result that only the graph still holds can never be read. Dropping one changes the program, so that is done once.
static void choose_results(CapturedGraph *graph) {
  for (int i = 0; !graph->has_chosen_results && i < graph->results.count; i++) {
    if (graph->results.items[i]->other_owners) continue;
    storage_free(graph->results.items[i]);
    graph->results.items[i] = NULL;
    graph->recording->results.items[i].is_dropped = true;
  }
  graph->has_chosen_results = true;
}

Error *captured_graph_compile(const Scope *scope, CapturedGraph *graph) {
  if (scope->recorder) return NULL;
  TRY(device_enter(scope->device));
  choose_results(graph);
  Error *error = recording_compile(scope, graph->recording, graph->arguments.items, true);
  device_unlock(scope->device);
  return error;
}

static Error *replay(const Scope *scope, CapturedGraph *graph, const Number *numbers) {
  choose_results(graph);
  Storage **held = graph->results.items;
  int count = graph->results.count;
  for (int i = 0; i < count; i++)
    if (held[i]) TRY(check_visible(scope, held[i]->value));
  // The last replay's results go first, so that two sets of gradients never take memory together.
  for (int i = 0; i < count; i++)
    if (held[i] && held[i]->value) storage_set(held[i], NULL, geometry_retain(held[i]->geometry));
  Storage **results = mem_zeroed((size_t)count * sizeof(Storage *));
  Error *error = recording_call_with(scope, graph->recording, graph->arguments.items, numbers, results);
  for (int i = 0; i < count; i++) {
    if (!results[i]) continue;
    // A result whose launch has failed is kept too, so that reading it raises.
    if (!held[i]->recorder)
      storage_set(held[i], value_retain(results[i]->value), geometry_retain(results[i]->geometry));
    storage_free(results[i]);
  }
  free(results);
  return error;
}

Error *captured_graph_replay(const Scope *scope, CapturedGraph *graph, KeySource keys) {
  Number *numbers = recording_numbers(graph->recording, keys);
  Error *error = device_enter(scope->device);
  if (!error) {
    error = replay(scope, graph, numbers);
    device_unlock(scope->device);
  }
  free(numbers);
  return error;
}
