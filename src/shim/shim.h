// shim.h: what the files of the shim share. The shim translates between PyTorch and the core, and holds no semantics.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>
#include <optional>

#include "shim/core.h"

namespace systolic {

inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

// The process's one device, which is null until the runtime has started.
inline std::atomic<Device *> core_device;

// module.cpp: the calls into Python, none of which is on the path of an op whose program exists.

void start_runtime();
int current_site();
std::string current_source();
// The function gives the programs of a call, for the named target.
using Rehearsal = std::function<std::vector<std::string>(const std::optional<std::string> &)>;
void report_compiled_graph(const Rehearsal &rehearsal);
void deliver_events(Event *first);
[[noreturn]] void rethrow_interruption();
// Throws if a signal's handler raises.
void check_signals();
// A RuntimeError of its own type, which tells the compiler that an op must run outside the recording.
[[noreturn]] void throw_needs_data(const char *message);

// accelerator.cpp

void hide_accelerator();
// Every use of the device comes here first. It costs one load, once the device is the accelerator.
void become_accelerator();
// 0 while the device is hidden, or autograd would start a thread for it, and then refuse to run in a forked child.
c10::DeviceIndex count_devices();

// scope.cpp

// What LayoutContext asks of the uploads of one rank.
struct UploadLayout {
  int64_t rank;
  BufferLayout layout;
};

// The settings that a `with` block overrides. They follow the thread's work onto autograd's threads.
struct Overrides {
  std::optional<EagerMode> mode;
  std::optional<Precision> precision;
  std::optional<bool> allows_fallback;
  std::optional<const CompileOptions *> options;
  Recorder *recorder = nullptr;
  class Capture *capture = nullptr;  // of a graph, if the recorder is that one's or takes part in it
  const char *label = nullptr;
  bool gathers = false, is_spmd = false;
  bool is_offline = false;                      // ops are told their sites, and compiled graphs are reported
  const UploadLayout *upload_layout = nullptr;  // interned
};
struct Defaults {
  std::atomic<EagerMode> mode{MODE_STRICT};
  std::atomic<Precision> precision{PRECISION_DEFAULT};
  std::atomic<const CompileOptions *> options{nullptr};
  std::atomic<bool> allows_fallback{false};
};
extern Defaults defaults;
Overrides current_overrides();
void enter_overrides(const Overrides &overrides);
void leave_overrides();
// A capture need not begin and end within the same `with` blocks. Calling the result ends it, on any thread.
std::function<void()> enter_capture(Capture *capture, Recorder *recorder);
// See DeviceSettings::current_thread.
int64_t user_thread();
// Its device is null if the runtime has not started.
Scope peek_scope();
// Also starts the runtime.
Scope current_scope();

// Throws the error, if there is one, as the exception that its kind names.
void check(Error *error);
// Within a backward pass, has its end cut what is pending and raise what has failed.
void follow_backward(const Scope &scope);
void end_op(const Scope &scope);

// alerts.cpp

// For torch.tpu.set_sync_debug_mode: warns of a wait for the device, or returns the error that refuses it.
Error *alert_wait();
// In deterministic mode PyTorch fills memory that would be uninitialized, from that byte of the storage on.
void fill_uninitialized(const at::Tensor &tensor, size_t first_byte);

// memory.cpp

c10::Allocator *device_allocator();
DType core_dtype(at::ScalarType type);
at::ScalarType scalar_type(DType dtype);
Tensor core_tensor(const at::TensorBase &tensor);
// Null for a slice of a storage, or one of another device.
Storage *storage_behind(const c10::Storage &storage);
void resize_storage(const c10::Storage &storage, size_t bytes);
// For a tensor that was made from a bare address: the same view of the whole storage there.
at::Tensor on_whole_storage(const at::Tensor &tensor);
// Takes the storage.
at::Tensor wrap(Storage *storage, const View &view);

// pinned.cpp

c10::Allocator *pinned_allocator();
bool is_pinned(const void *data);
// For a non-blocking copy between a CPU tensor and one on the device. Empty unless the former is pinned.
std::optional<PinnedMemory> hold_pinned(const at::Tensor &host, const at::Tensor &device, bool is_upload);
// If the tensor is pinned, waits for the non-blocking copies that write to it.
void wait_for_downloads(const at::Tensor &host);

// local_rank.cpp

// A second index that means this process's device: its local rank.
extern std::atomic<int> device_alias;
void set_device_alias(int index);

// device.cpp

inline thread_local c10::StreamId current_stream = 0;
constexpr const char *kOnlyStrided =
    "on the tpu device this op makes only strided tensors; convert its result, as with `.to_sparse()`";

// The bit of its id that pins a stream to the SparseCores.
constexpr c10::StreamId kSparseStream = 1LL << 48;
const at::Generator &default_generator();
// Steps of 4 keep to the rule of CUDA's offsets, on which callers of set_offset rely.
constexpr uint64_t kOffsetOfOneKey = 4;
struct RandomState {
  uint64_t seed, offset;
};
// Returns the state from before.
RandomState advance(const at::Generator &generator, uint64_t offset);
uint64_t random_key(RandomState state);

// graphs.cpp

// During a capture this is a number from which each replay makes a key.
uint64_t next_random_key(const at::Generator &generator);
// The graph cannot be replayed afterwards.
[[noreturn]] void fail_capture(Capture &capture, const char *message);
// A tensor on the device that each replay fills from the pinned one.
at::Tensor upload_at_each_replay(Capture &capture, const at::Tensor &pinned);
void download_at_each_replay(Capture &capture, const at::Tensor &pinned, const at::Tensor &from);

// peer_transfers.cpp

// Waits for each recv that the user has not waited for.
void finish_receives();
// Likewise for the sends of one group, or of all, at their end. Their receives are given up.
void finish_sends(std::optional<int64_t> group);

// tensors.cpp

// Whether the first tensor's memory is just what the core takes or gives for the second.
bool is_row_major_like(const at::Tensor &host, const at::Tensor &device);
void upload(const at::Tensor &to, const at::Tensor &from, DimMarks marks);

// marks.cpp

// For a tensor on the CPU this does not start the device.
void mark_dims(const at::Tensor &tensor, DimSet varying, DimSet fixed);
// Does nothing to a tensor that holds no storage of the device.
void mark_parameter(const at::Tensor &tensor);
DimMarks marks_of(const at::Tensor &host);

// missing_ops.cpp

extern std::atomic<int64_t> fallback_count;

// registry.cpp

void register_table();
// Of the rows for ATen's ops.
std::vector<std::pair<std::string, int64_t>> row_call_counts();

}  // namespace systolic
