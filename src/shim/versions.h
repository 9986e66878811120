// versions.h: what differs between the versions of PyTorch that the shim builds against.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <libkineto.h>

#include <string_view>
#include <torch/csrc/distributed/c10d/Types.hpp>

#if __has_include(<torch/csrc/profiler/standalone/privateuse1_profiler.h>)
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>
#define TORCH_HAS_PROFILER_REGISTRY
#endif

#if __has_include(<ATen/core/GraphImplInterface.h>)
#include <ATen/core/GraphImplInterface.h>
#define TORCH_HAS_GRAPH_REGISTRY
#endif

namespace systolic {

// Rows of the op table whose op came after 2.11, or went after 2.13. Any other that PyTorch lacks is a misspelling.
inline bool is_in_some_versions_only(std::string_view op) {
  return op == "_upsample_lanczos2d_aa" || op == "_upsample_lanczos2d_aa_backward" || op == "cholesky" ||
         op == "linalg_matrix_sqrth" || op == "linalg_polar";
}

// The only name in older ones, and an alias in newer ones.
using ReductionFactor = c10d::NCCLPreMulSumSupplement;

inline void register_profiler(const libkineto::ChildActivityProfilerFactory &create) {
#ifdef TORCH_HAS_PROFILER_REGISTRY
  torch::profiler::impl::PrivateUse1ProfilerRegistry::instance().registerFactory(create);
#else
  libkineto::api().registerProfilerFactory(create);
#endif
}

// Older ones have a constructor, which takes the numbers in another order than that of the fields.
inline libkineto::ResourceInfo profiler_row(int64_t id, const std::string &name) {
  libkineto::ResourceInfo row = {0, 0, 0, name};
  row.id = row.sortIndex = id;
  return row;
}

// Older ones have a fixed list of kinds, of which this is used by nothing but PyTorch's own C++ tests.
template <typename Kind = c10::DebugInfoKind>
Kind debug_info_kind() {
  static constexpr std::string_view kName = "systolic";
  if constexpr (std::is_enum_v<Kind>)
    return Kind::TEST_INFO_2;
  else
    return Kind(&kName);
}

}  // namespace systolic
