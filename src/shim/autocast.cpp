// autocast.cpp: torch.autocast("tpu"), with CUDA's lists of ops. One boxed kernel serves them all.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <ranges>

#include "shim/shim.h"
#include "shim/versions.h"

// Their header, ATen/autocast_mode.h, includes all of ATen.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor &arg, c10::DeviceType device_type);
}  // namespace at::autocast

namespace systolic {
namespace {

enum class Policy : uint8_t {
  kNarrow,       // the tensors are cast to autocast's dtype
  kFloat,        // to float32
  kWidest,       // to the wider of those two, if any of them has it
  kFloatResult,  // the dtype argument defaults to float32
};

constexpr std::pair<Policy, std::string_view> kPolicies[] = {
    {Policy::kNarrow,
     "_convolution _convolution.deprecated _scaled_dot_product_flash_attention _thnn_fused_gru_cell "
     "_thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc "
     "conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot "
     "linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention"},
    // CUDA refuses binary_cross_entropy, whose gradient can overflow float16, but bfloat16 has the range.
    {Policy::kFloat,
     "_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d "
     "_upsample_nearest_exact3d acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh "
     "cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm "
     "hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_sqrth log log10 log1p log2 logsumexp "
     "margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d "
     "norm.Scalar "
     "norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar "
     "pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan "
     "triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d "
     "upsample_nearest2d upsample_nearest3d upsample_trilinear3d"},
    {Policy::kWidest, "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"},
    {Policy::kFloatResult,
     "cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod "
     "prod.dim_int softmax.int sum sum.dim_IntList"},
};

bool is_eligible(const c10::IValue &value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  const at::Tensor &tensor = value.toTensor();
  return tensor.is_privateuseone() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

void cast(c10::IValue &value, at::ScalarType dtype) {
  if (is_eligible(value)) {
    value = at::autocast::cached_cast(dtype, value.toTensor(), kDevice.type());
  } else if (value.isTensorList()) {
    c10::List<at::Tensor> list;
    for (c10::IValue item : value.toListRef()) {
      cast(item, dtype);
      list.push_back(std::move(item).toTensor());
    }
    value = std::move(list);
  }
}

class AutocastKernel : public c10::OperatorKernel {
 public:
  explicit AutocastKernel(Policy policy) : policy_(policy) {}

  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet, torch::jit::Stack *stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    std::ranges::subrange arguments(stack->end() - std::ssize(op.schema().arguments()), stack->end());
    if (policy_ == Policy::kFloatResult) {
      // It is the last argument of each of these ops.
      if (is_eligible(arguments.front()) && arguments.back().isNone()) arguments.back() = at::kFloat;
    } else {
      at::ScalarType dtype = policy_ == Policy::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kDevice.type());
      for (const c10::IValue &argument : arguments)
        if (policy_ == Policy::kWidest && is_eligible(argument) && argument.toTensor().scalar_type() != dtype)
          dtype = at::kFloat;
      for (c10::IValue &argument : arguments) cast(argument, dtype);
    }
    op.callBoxed(stack);
  }

 private:
  Policy policy_;
};

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (auto [policy, names] : kPolicies)
    for (auto part : names | std::views::split(' ')) {
      std::string name(part.begin(), part.end());
      if (is_in_some_versions_only(name) && !c10::Dispatcher::singleton().findSchema({"aten::" + name, ""})) continue;
      m.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(policy)));
    }
}

}  // namespace systolic
