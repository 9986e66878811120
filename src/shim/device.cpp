// device.cpp: the device as PyTorch's hooks see it: its guard, streams, events and generators.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "shim/shim.h"
#include "shim/versions.h"

namespace systolic {

namespace {

void check_index(c10::DeviceIndex index) {
  TORCH_CHECK_VALUE(index <= 0 || index == device_alias, "tpu:", static_cast<int>(index),
                    " is not this process's device. Each process owns one, tpu:0; start one process for each device");
}

// All streams feed one queue, which runs in order, and copies keep that order wherever they share memory with other
// work. So every wait between streams holds already.
void wait_for_launches() {
  Scope scope = peek_scope();
  if (core_device) check(graph_synchronize(&scope));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  // Autograd asks for the stream of each tensor that it records, so this also sees a program that has only fake ones.
  static c10::Stream stream(c10::StreamId id) {
    become_accelerator();
    return c10::Stream(c10::Stream::UNSAFE, kDevice, id);
  }
  // Where every rank must cut alike, an event that keeps no time cuts nothing, and stands for all work so far.
  static inline char unplaced;
  static Marker *marker(void *event) { return static_cast<Marker *>(event); }

  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return count_devices(); }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override { check_index(device.index()); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    check_index(device.index());
    return kDevice;
  }
  c10::DeviceCapability getDeviceCapability(c10::Device) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
      capability.capability_data.capability_bits |= 1ULL << static_cast<int>(scalar_type(static_cast<DType>(dtype)));
    return capability;
  }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last;
    check_index(device.index());
    return stream(++last);
  }
  bool queryStream(const c10::Stream &) const override {
    Scope scope = current_scope();
    bool is_idle = false;
    check(graph_query(&scope, &is_idle));
    return is_idle;
  }
#ifdef TORCH_HAS_GRAPH_REGISTRY
  bool isStreamCapturing(const c10::Stream &) const override { return current_overrides().capture; }
#endif
  void synchronizeStream(const c10::Stream &) const override {
    check(alert_wait());
    wait_for_launches();
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_index(index);
    if (!peek_scope().recorder) finish_receives();
    wait_for_launches();
  }

  void record(void **event, const c10::Stream &, c10::DeviceIndex, c10::EventFlag flag) const override {
    Scope scope = current_scope();
    if (scope.is_spmd && flag == c10::EventFlag::PYTORCH_DEFAULT) {
      destroyEvent(std::exchange(*event, &unplaced), 0);
      return;
    }
    Marker *reached = nullptr;
    Error *error = graph_record_marker(&scope, &reached);
    if (!error) destroyEvent(std::exchange(*event, reached), 0);
    check(error);
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    if (event && event != &unplaced) marker_release(marker(event));
  }
  void block(void *, const c10::Stream &) const override {}
  bool queryEvent(void *event) const override {
    if (event == &unplaced) return queryStream(stream(0));
    bool is_reached = true;
    if (event) check(graph_query_marker(marker(event), &is_reached));
    return is_reached;
  }
  void synchronizeEvent(void *event) const override {
    if (event == &unplaced)
      synchronizeDevice(0);
    else if (event)
      check(graph_wait_for_marker(marker(event)));
  }
  double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end && queryEvent(start) && queryEvent(end),
                "Both events must be recorded and completed before calculating elapsed time; synchronize first");
    return 1e3 * (marker_time(marker(end)) - marker_time(marker(start)));
  }
};

// SplitMix64's finalizer. It turns a saved generator state into random numbers, so it must never change.
uint64_t split_mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

struct Generator final : c10::GeneratorImpl {
  struct {
    uint64_t seed = c10::detail::getNonDeterministicRandom(), offset = 0;
  } state;

  Generator() : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override { return (state = {}).seed; }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl &bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "a tpu generator's state has ", sizeof state, " bytes, not ",
                bytes.numel());
    std::memcpy(static_cast<void *>(&state), bytes.data(), sizeof state);
  }
  GeneratorImpl *clone_impl() const override {
    auto *copy = new Generator;
    copy->state = state;
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return core_device != nullptr; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex index) const override { check_index(index); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    check_index(index);
    return 0;
  }
  at::Device getDeviceFromPtr(void *) const override { return kDevice; }
  bool isPinnedPtr(const void *data) const override { return is_pinned(data); }
  at::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
  const at::Generator &getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    check_index(index);
    at::Generator generator = at::make_generator<Generator>();
    generator.set_current_seed(c10::default_rng_seed_val);
    return generator;
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const bool kHasHooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

const at::Generator &default_generator() {
  static const auto *generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

RandomState advance(const at::Generator &generator, uint64_t offset) {
  auto *source = dynamic_cast<Generator *>(generator.unsafeGetGeneratorImpl());
  TORCH_CHECK(source, "Expected a 'tpu' device type for generator but found '", generator.device().type(),
              "'; use torch.Generator(\"tpu\")");
  std::lock_guard lock(source->mutex_);
  return {source->state.seed, std::exchange(source->state.offset, source->state.offset + offset)};
}

uint64_t random_key(RandomState state) { return split_mix(split_mix(state.seed) + state.offset + kOffsetOfOneKey); }

}  // namespace systolic
