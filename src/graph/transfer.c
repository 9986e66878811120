// transfer.c: copies between the host and the device. Padding is added and cut on the host, and so are views where
// that is cheap, so that a transfer needs no program for its exact size.
#include "graph/transfer.h"

#include <string.h>

#include "base/fault.h"
#include "base/timeline.h"
#include "graph/births.h"
#include "graph/events.h"
#include "graph/policy.h"
#include "graph/queue.h"
#include "graph/record.h"
#include "graph/state.h"
#include "graph/status.h"

enum { CHEAP_DOWNLOAD_BYTES = 64 << 10 };

static Error *allocate_staging(int64_t bytes, void **out) {
  *out = fault_is_due(FAULT_ALLOCATION) ? NULL : malloc((size_t)MAX(bytes, 1));
  if (*out) return NULL;
  return error_create(ERR_OUT_OF_MEMORY, "the host has no room to stage a transfer of %lld bytes", (long long)bytes);
}

static SpanId begin_transfer(SpanKind kind, int64_t bytes) {
  graph_begin_transfer();
  if (!timeline_is_on()) return 0;
  SpanId span =
      timeline_open((Span){kind, mem_copy_string(kind == SPAN_UPLOAD ? "Upload" : "Download"), .bytes = bytes});
  timeline_begin(span);
  return span;
}

static void end_transfer(SpanId span) {
  timeline_end(span);
  graph_end_transfer();
}

static Error *upload_buffer(const Form *form, const void *data, DeviceBuffer **out) {
  int64_t extents[MAX_RANK];
  for (int i = 0; i < form->rank; i++) extents[i] = form->factors[i].extent;
  if (!form->is_padded && !form->is_permuted) return buffer_upload(form->dtype, form->rank, extents, data, out);
  void *image;
  TRY(allocate_staging(form->bytes, &image));
  form_to_image(form, data, image);
  Error *error = buffer_upload(form->dtype, form->rank, extents, image, out);
  free(image);
  return error;
}

// Memory that running programs still use comes back only when they end.
static Error *upload_once_there_is_room(const Form *form, const void *data, DeviceBuffer **out) {
  for (bool is_last_try = queue_is_idle();; is_last_try = true) {
    SpanId span = begin_transfer(SPAN_UPLOAD, form->bytes);
    Error *error = upload_buffer(form, data, out);
    end_transfer(span);
    if (!error || error->kind != ERR_OUT_OF_MEMORY) return error;
    if (is_last_try) return explain_out_of_memory(error);
    error_destroy(error);
    TRY(queue_wait_for_device());
  }
}

Error *graph_upload(const Scope *scope, const Tensor *to, const void *data, int64_t padded_dims, const int64_t *order) {
  TRY(tensor_check_bounds(to));
  if (view_numel(&to->view) == 0) return NULL;
  TRY(graph_enter());
  Error *error = queue_admit_upload(view_numel(&to->view) * dtype_size(to->view.dtype));
  uint8_t birthplace = 0;
  DimSet padded = padded_dims == PAD_IF_VARYING ? births_pad_upload(&to->view, &birthplace) : (DimSet)padded_dims;
  Form *form = form_of_view(&to->view, padded, order);
  DeviceBuffer *buffer = NULL;
  if (!error) error = upload_once_there_is_room(form, data, &buffer);
  if (error) {
    form_release(form);
    graph_leave();
    return error;
  }
  // The storage was counted while it waited for this buffer.
  if (to->storage->is_counted && tensor_covers_storage(to)) storage_set(to->storage, NULL, NULL);
  Value *value = value_create(form, buffer);
  value->birthplace = birthplace;
  policy_note_upload(form->bytes);
  error = record_write(scope, to, value);
  value_release(value);
  graph_leave();
  return error;
}

// These two run without the lock.
static Error *download_value(const Value *value, void *data) {
  const Form *form = value->form;
  if (!form->is_padded && !form->is_permuted)
    return buffer_download(value->buffer, form->rank, data, (size_t)form->bytes);
  void *image;
  TRY(allocate_staging(form->bytes, &image));
  Error *error = buffer_download(value->buffer, form->rank, image, (size_t)form->bytes);
  if (!error) form_from_image(form, image, data);
  free(image);
  return error;
}

static Error *download_view(const Value *value, const View *view, void *data) {
  void *memory;
  TRY(allocate_staging(value->form->bytes, &memory));
  Error *error = download_value(value, memory);
  if (!error) host_gather(view, memory, data);
  free(memory);
  return error;
}

// Runs without the lock.
static Error *copy_as(const Value *value, const Form *form, DeviceBuffer **out) {
  void *data;
  TRY(allocate_staging(value->form->bytes, &data));
  Error *error = download_value(value, data);
  if (!error) error = upload_buffer(form, data, out);
  free(data);
  return error;
}

Error *storage_pad(Storage *storage, DimSet dims) {
  Value *value = value_retain(storage->value);
  Form *form = form_of_view(&storage->geometry->view, dims | form_padded_dims(value->form), NULL);
  DeviceBuffer *buffer = NULL;
  graph.stats.host_reads++;
  if (events_are_verbose()) events_add((Event){EVENT_READ, "pad_dynamic_input", value->form->bytes});
  Error *error = queue_wait_for(value);
  if (!error) {
    SpanId span = begin_transfer(SPAN_DOWNLOAD, value->form->bytes);
    error = copy_as(value, form, &buffer);
    end_transfer(span);
  }
  Value *padded = value_create(form, buffer);
  if (!error && storage->value == value) storage_set(storage, value_retain(padded), geometry_retain(storage->geometry));
  value_release(padded);
  value_release(value);
  return error;
}

static bool is_cut_on_host(const Tensor *tensor, int64_t bytes) {
  const Storage *storage = tensor->storage;
  if (tensor_is_whole_value(tensor) || tensor->view.is_conj || tensor->view.is_neg) return false;
  return view_is_dense_in_order(&storage->geometry->view, NULL) &&
         storage->bytes <= MAX(4 * bytes, CHEAP_DOWNLOAD_BYTES);
}

static Error *download(const Scope *scope, const Tensor *from, void *data, CutReason reason) {
  TRY(tensor_check_bounds(from));
  // Reads go past any recorder: they see only data that exists.
  Scope outside = *scope;
  outside.recorder = NULL;
  Value *value = from->storage->value;
  if (value ? value->recorder : from->storage->recorder)
    return error_create(ERR_NEEDS_DATA,
                        "this tensor belongs to a function that is or was being recorded, so it has no data to read; "
                        "keep .item(), .cpu(), printing and data-dependent shapes out of that function");
  int64_t bytes = view_numel(&from->view) * dtype_size(from->view.dtype);
  graph.stats.host_reads++;
  graph.epoch++;
  if (!bytes || !value) {
    if (bytes) memset(data, 0, (size_t)bytes);
    return status_drain();
  }

  bool on_host = is_cut_on_host(from, bytes);
  if (on_host)
    value_retain(value);
  else
    TRY(record_read(&outside, from, &value));
  value = policy_cut_for(&outside, value, reason);
  if (events_are_verbose()) events_add((Event){EVENT_READ, cut_reason_name(reason), bytes});
  Error *error = queue_wait_for(value);
  if (!error) error = status_drain();
  if (!error) {
    SpanId span = begin_transfer(SPAN_DOWNLOAD, value->form->bytes);
    error = on_host ? download_view(value, &from->view, data) : download_value(value, data);
    end_transfer(span);
  }
  value_release(value);
  return error;
}

Error *graph_download(const Scope *scope, const Tensor *from, void *data, bool is_scalar) {
  TRY(graph_enter());
  Error *error = download(scope, from, data, is_scalar ? CUT_SCALAR : CUT_TRANSFER);
  graph_leave();
  return error;
}
