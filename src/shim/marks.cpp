// marks.cpp: the dimensions that the user has marked as varying or as fixed.
//
// A tensor on the device is padded at once. One on the CPU keeps its marks here until it is uploaded, since reading
// Dynamo's own from its Python object would need the GIL at every upload.
#include <mutex>

#include "shim/shim.h"

namespace systolic {
namespace {

struct MarkedTensor {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  DimMarks marks;
};

struct MarkedTensors {
  std::mutex mutex;
  std::unordered_map<const c10::TensorImpl *, MarkedTensor> by_address;
  size_t count_for_sweep = 0;
};

MarkedTensors &marked_tensors() {
  static auto *all = new MarkedTensors;
  return *all;
}

}  // namespace

void mark_dims(const at::Tensor &tensor, DimSet varying, DimSet fixed) {
  if (tensor.is_privateuseone()) {
    Scope scope = current_scope();
    Tensor marked = core_tensor(tensor);
    check(graph_mark_dims(&scope, &marked, {varying, fixed}));
    return;
  }
  MarkedTensors &all = marked_tensors();
  std::lock_guard lock(all.mutex);
  if (all.by_address.size() >= all.count_for_sweep) {
    std::erase_if(all.by_address, [](const auto &entry) { return entry.second.tensor.expired(); });
    all.count_for_sweep = 2 * all.by_address.size() + 1;
  }
  MarkedTensor fresh = {decltype(MarkedTensor::tensor)(tensor.getIntrusivePtr())};
  DimMarks &marks = all.by_address.try_emplace(tensor.unsafeGetTensorImpl(), fresh).first->second.marks;
  marks = {(marks.varying & ~fixed) | varying, (marks.fixed & ~varying) | fixed};
}

void mark_parameter(const at::Tensor &tensor) {
  bool is_ours =
      tensor.is_privateuseone() && tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  if (Storage *storage = is_ours ? storage_behind(tensor.storage()) : nullptr) storage_mark_parameter(storage);
}

DimMarks marks_of(const at::Tensor &host) {
  MarkedTensors &all = marked_tensors();
  std::lock_guard lock(all.mutex);
  auto found = all.by_address.find(host.unsafeGetTensorImpl());
  return found == all.by_address.end() ? PAD_IF_VARYING : found->second.marks;
}

}  // namespace systolic
