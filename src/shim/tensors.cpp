// tensors.cpp: the few ops that make tensors exist, change their metadata, or cross to and from the host.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/Resize.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_embedding_bag_backward_native.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "shim/shim.h"

namespace systolic {
namespace {

using Dtype = std::optional<at::ScalarType>;
using Format = std::optional<at::MemoryFormat>;

// Tells the storage its likely shape, which keeps a later partial write from flattening it.
at::Tensor shaped(at::Tensor tensor) {
  Tensor made = core_tensor(tensor);
  storage_suggest_shape(made.storage, &made.view);
  return tensor;
}

at::Tensor fresh(at::Tensor tensor) {
  tensor = shaped(std::move(tensor));
  fill_uninitialized(tensor, 0);
  return tensor;
}

void check_options(std::optional<at::Layout> layout, std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(at::kStrided) == at::kStrided, kOnlyStrided);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  if (device) c10::impl::getDeviceGuardImpl(kDevice.type())->setDevice(*device);
}

at::Tensor empty(at::IntArrayRef sizes, Dtype dtype, std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, Format format) {
  check_options(layout, device, pinned);
  return fresh(at::detail::empty_generic(sizes, device_allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                         c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Dtype dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  check_options(layout, device, pinned);
  return fresh(at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                                 c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                                 c10::dtype_or_default(dtype)));
}

// Sets the sizes, with row-major strides if none are given, and grows the storage to hold them.
void set_geometry(const at::Tensor &self, at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  auto offset = static_cast<size_t>(self.storage_offset());
  size_t bytes = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                                 : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (c10::multiply_integers(sizes) && bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
  if (strides.empty())
    self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  else
    self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  // A storage that was made from a bare address may have no memory, which is an error only once it is used.
  if (storage_behind(self.storage())) shaped(self);
}

const at::Tensor &resize_(const at::Tensor &self, at::IntArrayRef sizes, Format format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  size_t old_bytes = self.storage().nbytes();
  if (self.sizes() != sizes) set_geometry(self, sizes, {});
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  fill_uninitialized(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema demands it
}

at::Tensor &set_storage(at::Tensor &self, at::Storage source, int64_t offset, at::IntArrayRef sizes,
                        at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(source), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  set_geometry(self, sizes, strides);
  return self;
}

at::Tensor &set_empty(at::Tensor &self) {
  return set_storage(self, at::Storage(at::Storage::use_byte_size_t(), 0, device_allocator(), true), 0, {0}, {});
}

// A clone of any storage shares its value until either is written to.
at::Tensor lazy_clone(const at::Tensor &self) {
  const c10::Storage &storage = self.storage();
  if (!storage_behind(storage)) return self.clone();
  c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(), device_allocator(), true);
  device_allocator()->copy_data(copy.mutable_data(), storage.data(), storage.nbytes());
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(copy), self.key_set(), self.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(self.sizes(), self.strides(), self.storage_offset());
  return result;
}

at::Tensor download(const at::Tensor &from, at::Tensor to, bool is_scalar) {
  Scope scope = current_scope();
  Tensor source = core_tensor(from);
  check(graph_download(&scope, &source, to.mutable_data_ptr(), is_scalar));
  return to;
}

at::Tensor host_like(const at::Tensor &tensor) { return at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()); }

at::Scalar local_scalar(const at::Tensor &self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return at::native::_local_scalar_dense_cpu(download(self, host_like(self), true));
}

const BufferLayout *upload_layout(const at::Tensor &to) {
  const UploadLayout *asked = current_overrides().upload_layout;
  return asked && asked->rank == to.dim() ? &asked->layout : nullptr;
}

// Starts a copy between the host and the device. Returns false if it must be a blocking one instead, which is also the
// one to raise an error about the sizes.
bool start_copy(const at::Tensor &to, const at::Tensor &from, DimMarks marks) {
  bool is_upload = to.is_privateuseone();
  const at::Tensor &host = is_upload ? from : to, &device = is_upload ? to : from;
  Scope scope = current_scope();
  // A compiled graph moves its work on the host about, and reads CPU scalars by itself, with no regard for copies.
  if (scope.recorder || scope.gathers || scope.mode == MODE_DEBUG) return false;
  if (!host.is_cpu() || !at::is_expandable_to(from.sizes(), to.sizes())) return false;
  Tensor tensor = core_tensor(device);
  if (!to.numel()) return true;
  std::optional<PinnedMemory> memory = hold_pinned(host, device, is_upload);
  if (!memory) return false;
  check(is_upload ? graph_start_upload(&scope, &tensor, *memory, marks, upload_layout(to))
                  : graph_start_download(&scope, &tensor, *memory));
  if (is_upload) end_op(scope);
  return true;
}

bool is_same_view(const at::Tensor &x, const at::Tensor &y) {
  return y.has_storage() && at::native::is_set_to(x, y) && x.dtype() == y.dtype() && x.is_conj() == y.is_conj() &&
         x.is_neg() == y.is_neg();
}

at::Tensor &copy_(at::Tensor &self, const at::Tensor &source, bool non_blocking) {
  TORCH_CHECK(!self._is_zerotensor(), "ZeroTensors are immutable. Please materialize the tensor using `.clone()`");
  if (source._is_zerotensor()) return self.zero_();
  if (self.is_same(source)) return self;
  // `x[i] += 1` ends by copying a view to itself, which the CPU allows even if that is expanded.
  if (at::has_internal_overlap(self) == at::MemOverlap::Yes && is_same_view(self, source)) return self;
  at::assert_no_internal_overlap(self);
  bool same_sizes = self.sizes() == source.sizes();
  // Pickling makes tensors from bare addresses, and that of no bytes is null.
  if (same_sizes && !self.numel() && !(self.storage().resizable() && source.storage().resizable())) return self;
  DimMarks marks = same_sizes && source.is_cpu() ? marks_of(source) : PAD_IF_VARYING;
  // What is trained keeps its size.
  if (source.requires_grad() && !at::GradMode::is_enabled()) marks.fixed = ~marks.varying;
  if (non_blocking && self.is_privateuseone() != source.is_privateuseone() && start_copy(self, source, marks))
    return self;
  const at::Tensor &host = self.is_cpu() ? self : source;
  Capture *capture = host.is_cpu() ? current_overrides().capture : nullptr;
  if (capture && source.is_cpu() && is_pinned(source.storage().data())) {
    copy_(self, upload_at_each_replay(*capture, source), false);
  } else if (capture && non_blocking && self.is_cpu() && is_pinned(self.storage().data())) {
    download_at_each_replay(*capture, self, source.expand(self.sizes()));
  } else if (!source.is_privateuseone()) {
    upload(self, source, marks);
  } else if (self.is_privateuseone()) {
    at::assert_no_partial_overlap(self, source);
    at::Tensor expanded = same_sizes ? source : source.expand(self.sizes());
    Scope scope = current_scope();
    Tensor to = core_tensor(self), from = core_tensor(expanded);
    check(graph_assign(&scope, &to, &from));
    end_op(scope);
  } else if (is_row_major_like(self, source)) {
    download(source, self, false);
  } else {
    self.copy_(download(source, host_like(source), false));
  }
  return self;
}

at::Tensor copy_from(const at::Tensor &source, const at::Tensor &to, bool non_blocking) {
  at::Tensor self = to;
  return copy_(self, source, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor &source, const at::Tensor &to) {
  return copy_from(source, to.resize_(source.sizes()), false);
}

// Without this, Module.to would replace each parameter, which unties weights and orphans the optimizer.
// Little else asks, so this also shows which tensors are parameters.
bool can_share_data(const at::Tensor &self, const at::Tensor &from) {
  auto is_plain = [](const at::Tensor &t) {
    return (t.is_cpu() || t.is_privateuseone()) && t.layout() == at::kStrided && !t.is_quantized() && !t.is_nested();
  };
  if (is_plain(self) && is_plain(from)) mark_parameter(from);
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// Asking a symbolic size for its value would fix it. It is at least 2, and where it differs from the same dimension of
// another operand no form of attention accepts them, so it stands as that one's size.
c10::SmallVector<int64_t, 4> plain_sizes(const at::Tensor &tensor, at::ArrayRef<at::Tensor> operands) {
  c10::SmallVector<int64_t, 4> sizes;
  for (int64_t d = 0; d < tensor.dim(); d++) {
    int64_t stand_in = 2;
    for (const at::Tensor &other : operands)
      if (d < other.dim()) stand_in = std::max(stand_in, other.sym_size(d).maybe_as_int().value_or(0));
    sizes.push_back(tensor.sym_size(d).maybe_as_int().value_or(stand_in));
  }
  return sizes;
}

bool fuses_attention(at::ArrayRef<at::Tensor> operands, bool groups_heads) {
  // The fused op has no rule for torch.func's transforms.
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  if (std::ranges::any_of(operands,
                          [&](const at::Tensor &t) { return t.is_nested() || t.key_set().has_any(kWrappers); }))
    return false;
  std::array<c10::SmallVector<int64_t, 4>, 3> sizes;
  std::array<View, 3> views{};
  for (size_t i = 0; i < views.size(); i++) {
    sizes[i] = plain_sizes(operands[i], operands);
    views[i] = {core_dtype(operands[i].scalar_type()), static_cast<int>(sizes[i].size()), sizes[i].data()};
  }
  return attention_accepts(views[0], views[1], views[2], groups_heads);
}

// Off CUDA, PyTorch takes flash to mean the CPU's op, which cannot draw dropout. cuDNN's stands for the kernel instead,
// but gives a mask no gradient.
at::SDPBackend allowed_backend(bool trains_mask) {
  const at::Context &context = at::globalContext();
  bool kernel = context.userEnabledFlashSDP() || context.userEnabledCuDNNSDP();
  bool portable = context.userEnabledMemEfficientSDP();
  if (context.userEnabledOverrideableSDP() || (kernel && (portable || trains_mask)))
    return at::SDPBackend::overrideable;
  if (kernel) return at::SDPBackend::cudnn_attention;
  return portable ? at::SDPBackend::efficient_attention : at::SDPBackend::math;
}

int64_t choose_attention(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value,
                         const std::optional<at::Tensor> &mask, double, bool, std::optional<double>,
                         bool groups_heads) {
  bool is_fused = fuses_attention({query, key, value}, groups_heads);
  return static_cast<int64_t>(is_fused ? allowed_backend(mask && mask->requires_grad()) : at::SDPBackend::math);
}

}  // namespace

bool is_row_major_like(const at::Tensor &host, const at::Tensor &device) {
  return host.is_cpu() && host.sizes() == device.sizes() && host.dtype() == device.dtype() && host.is_contiguous() &&
         !host.is_conj() && !host.is_neg();
}

void upload(const at::Tensor &to, const at::Tensor &from, DimMarks marks) {
  Scope scope = current_scope();
  Tensor target = core_tensor(to);
  wait_for_downloads(from);
  at::Tensor data = is_row_major_like(from, to) ? from : host_like(to).copy_(from);
  check(graph_upload(&scope, &target, data.const_data_ptr(), marks, upload_layout(to)));
  end_op(scope);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("set_", set_empty);
  m.impl("set_.source_Storage", static_cast<at::Tensor &(*)(at::Tensor &, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_lazy_clone", lazy_clone);
  m.impl("copy_", copy_);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", local_scalar);
  m.impl("_has_compatible_shallow_copy_type", can_share_data);
  m.impl("_fused_sdp_choice", choose_attention);
  // This only chooses between the dense gradient's op and the sparse one's.
  m.impl("_embedding_bag_backward", at::native::_embedding_bag_backward_symint);
  m.impl("record_stream", [](at::Tensor &, at::Stream) {});
}

}  // namespace systolic

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &systolic::choose_attention)
}
