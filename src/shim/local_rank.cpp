// local_rank.cpp: a script for CUDA names its device by the local rank, so that index means tpu:0 too.
#include <ATen/ops/to_native.h>
#include <torch/library.h>

#include "shim/shim.h"

namespace systolic {

std::atomic<int> device_alias;

namespace {

c10::Device without_alias(c10::Device device) {
  return device.type() == kDevice.type() && device.index() == device_alias ? kDevice : device;
}

at::Tensor to_device(const at::Tensor &self, c10::Device device, at::ScalarType dtype, bool non_blocking, bool copy,
                     std::optional<at::MemoryFormat> format) {
  return at::native::to(self, without_alias(device), dtype, non_blocking, copy, format);
}

at::Tensor to_options(const at::Tensor &self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                      std::optional<c10::Device> device, std::optional<bool> pinned, bool non_blocking, bool copy,
                      std::optional<at::MemoryFormat> format) {
  if (device) device = without_alias(*device);
  return at::native::to(self, dtype, layout, device, pinned, non_blocking, copy, format);
}

// PyTorch would take the alias for another device and make a copy, so that a write to the result would be lost.
bool register_conversions() {
  // Inference mode skips autograd's key.
  for (c10::DispatchKey key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    auto *library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library->impl("to.device", to_device).impl("to.dtype_layout", to_options);
  }
  return true;
}

}  // namespace

void set_device_alias(int index) {
  device_alias = index;
  // Only a process that has an alias needs these kernels, and an exported graph keeps `to` whole without them.
  if (index) [[maybe_unused]]
    static const bool kIsRegistered = register_conversions();
}

}  // namespace systolic
