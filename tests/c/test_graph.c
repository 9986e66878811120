// The whole core without PyTorch: ops are recorded, cut, compiled and run on the host plugin. Each test gets a device
// of its own, and LeakSanitizer sees that discarding it frees everything.
#include "graph/capture/capture.h"
#include "graph/compile/events.h"
#include "support.h"
#include "vector.h"

static Vector upload(Device *device, DType dtype, int64_t length, const void *data, DimMarks marks) {
  Vector v = {NULL, dtype, length, 1};
  CHECK_OK(vector_upload(device, &v, data, marks));
  return v;
}

static float element(Device *device, const Vector *v, int64_t index) {
  float value;
  CHECK_OK(download(device, &(Vector){v->storage, v->dtype, 1, 1, v->offset + index * v->stride}, &value));
  return value;
}

static Vector plus(const Scope *scope, const Vector *x, double addend) {
  Vector sum = {0};
  CHECK_OK(vector_plus(scope, x, addend, &sum));
  return sum;
}

static void writes_through_views_land(const Scope *scope) {
  Device *device = scope->device;
  Vector x = upload(device, DTYPE_F32, 6, (float[]){0, 1, 2, 3, 4, 5}, PAD_NEVER);
  int64_t programs = graph_stats(device).programs;
  for (int i = 1; i <= 100; i++) CHECK_OK(vector_add_in_place(scope, &(Vector){x.storage, DTYPE_F32, 3, 2, 1}, i));
  CHECK(element(device, &x, 2) == 2 && element(device, &x, 3) == 3 + 5050);
  CHECK(graph_stats(device).programs - programs <= 2);
  CHECK_EQUAL(graph_stats(device).bytes.current, 6 * sizeof(float));
  storage_destroy(x.storage);
}

static void one_program_sums_every_padded_length(const Scope *scope) {
  Device *device = scope->device;
  float ones[FIRST_BUCKET];
  for (int i = 0; i < FIRST_BUCKET; i++) ones[i] = 1;
  int64_t programs = graph_stats(device).programs;
  for (int64_t length = 2; length <= FIRST_BUCKET; length += 7) {
    Vector x = upload(device, DTYPE_F32, length, ones, (DimMarks){DIM_BIT(0)});
    Tensor tensor = tensor_of(&x);
    Vector sum = {0};
    CHECK_OK(vector_call(scope, (Call){row("sum"), &(Arg){ARG_TENSOR}, 1, &tensor, 1}, &sum));
    CHECK_OK(graph_end_op(scope));
    CHECK(element(device, &sum, 0) == (float)length);
    storage_destroy(x.storage);
    storage_destroy(sum.storage);
  }
  CHECK_EQUAL(graph_stats(device).programs - programs, 1);
}

static void a_bad_index_is_raised_once(const Scope *scope) {
  Device *device = scope->device;
  Vector x = upload(device, DTYPE_F32, 2, (float[]){5, 6}, PAD_NEVER),
         ids = upload(device, DTYPE_I64, 2, (int64_t[]){1, 2}, PAD_NEVER);
  Vector picked = {0};
  CHECK_OK(vector_select(scope, &x, &ids, &picked));
  CHECK_ERROR(download(device, &picked, (float[2]){0}), ERR_INDEX, "index_select");
  CHECK(element(device, &picked, 0) == 6);
  storage_destroy(x.storage);
  storage_destroy(ids.storage);
  storage_destroy(picked.storage);
}

static void a_failed_compile_fails_its_dependents_alone(const Scope *scope) {
  Device *device = scope->device;
  Scope broken = *scope;
  CHECK_OK(compile_options_with(NULL, "xla_no_such_option", "true", &broken.options));
  Vector x = upload(device, DTYPE_F32, 1, (float[]){1}, PAD_NEVER), y = plus(&broken, &x, 1);
  Vector z = plus(&broken, &y, 1);
  error_destroy(graph_end_op(&broken));
  Error *error = download(device, &z, (float[1]){0});
  CHECK(error);
  CHECK_CONTAINS(error->message, "xla_no_such_option");
  error_destroy(error);
  CHECK(element(device, &x, 0) == 1);
  CHECK_OK(graph_synchronize(scope));
  storage_destroy(x.storage);
  storage_destroy(y.storage);
  storage_destroy(z.storage);
}

static Recording *record_additions(Device *device, int count) {
  Scope scope = {device, .recorder = recorder_create(device, NULL, false)};
  Vector x = {NULL, DTYPE_F32, 1, 1};
  Tensor tensor = tensor_of(&x);
  CHECK_OK(recorder_add_placeholder(scope.recorder, &tensor.view, &x.storage));
  for (int i = 0; i < count; i++) CHECK_OK(vector_add_in_place(&scope, &x, 1));
  Recording *recording;
  CHECK_OK(recorder_finish(&scope, &x.storage, 0, NULL, (CallOptions){0}, &recording));
  storage_destroy(x.storage);
  recorder_destroy(scope.recorder);
  return recording;
}

static void recordings_run_and_deep_ones_need_no_stack(const Scope *scope) {
  Device *device = scope->device;
  Recording *recording = record_additions(device, 3);
  Vector x = upload(device, DTYPE_F32, 1, (float[]){1}, PAD_NEVER);
  Tensor tensor = tensor_of(&x);
  CHECK_OK(recording_prepare(scope, recording, &tensor, true));
  CHECK(element(device, &x, 0) == 1);
  for (int i = 0; i < 2; i++) CHECK_OK(recording_call(scope, recording, &tensor, (KeySource){0}, NULL));
  CHECK(element(device, &x, 0) == 7);
  storage_destroy(x.storage);
  recording_destroy(recording);

  recording = record_additions(device, 50000);
  Text text = {0};
  CHECK_OK(recording_print(recording, PRINT_PLAIN, NULL, &text));
  CHECK(text.length > 50000 * strlen("stablehlo.add"));
  text_destroy(&text);
  recording_destroy(recording);
}

static Device *new_device(int64_t memory_limit) {
  return device_create(&(DeviceSettings){.target.checks_indices = true, .memory_limit = memory_limit});
}

static void on_a_new_device(void (*test)(const Scope *scope), EagerMode mode) {
  Device *device = new_device(0);
  test(&(Scope){device, mode, .is_deterministic = true});
  CHECK_OK(graph_settle(device));
  GraphStats stats = graph_stats(device);
  CHECK(stats.bytes.current == 0 && stats.pending_ops == 0 && stats.padding_faults == 0);
  device_destroy(device);
}

static void two_devices_share_nothing(void) {
  Device *small = new_device(16), *large = new_device(0);
  Scope strict = {small}, fused = {large, MODE_FUSE};
  Vector x = upload(large, DTYPE_F32, 8, (float[8]){1}, PAD_NEVER), y = plus(&fused, &x, 1);
  CHECK_OK(graph_end_op(&fused));
  CHECK_ERROR(storage_create(&strict, 32, &(Storage *){0}), ERR_OUT_OF_MEMORY, "out of memory");
  CHECK_OK(graph_synchronize(&strict));
  CHECK(graph_stats(small).bytes.current == 0 && graph_stats(small).launches == 0);
  CHECK(graph_stats(large).pending_ops == 1 && graph_stats(large).out_of_memory == 0);
  device_destroy(small);
  CHECK(element(large, &y, 0) == 2);
  device_destroy(large);
}

static void do_nothing(void *unused) { (void)unused; }

static void a_device_is_discarded_in_the_middle_of_its_work(void) {
  Device *device = new_device(0);
  Scope strict = {device}, fused = {device, MODE_FUSE};
  Vector x = upload(device, DTYPE_F32, 3, (float[]){1, 2, 3}, PAD_NEVER);
  Vector ids = upload(device, DTYPE_I64, 3, (int64_t[]){0, 1, 7}, PAD_NEVER), picked = {0};
  CHECK_OK(vector_select(&strict, &x, &ids, &picked));
  float pinned[3] = {0};
  Tensor tensor = tensor_of(&picked);
  CHECK_OK(graph_start_download(&strict, &tensor, (PinnedMemory){pinned, sizeof pinned, .release = do_nothing}));
  CHECK_OK(vector_add_in_place(&fused, &x, 1));
  device_destroy(device);
  CHECK(pinned[1] == 2);
}

int main(void) {
  start_host_runtime();
  on_a_new_device(writes_through_views_land, MODE_STRICT);
  on_a_new_device(writes_through_views_land, MODE_FUSE);
  on_a_new_device(one_program_sums_every_padded_length, MODE_STRICT);
  on_a_new_device(a_bad_index_is_raised_once, MODE_STRICT);
  on_a_new_device(a_failed_compile_fails_its_dependents_alone, MODE_STRICT);
  on_a_new_device(recordings_run_and_deep_ones_need_no_stack, MODE_STRICT);
  two_devices_share_nothing();
  a_device_is_discarded_in_the_middle_of_its_work();
  executables_shutdown();
  events_destroy(events_take());
  return 0;
}
