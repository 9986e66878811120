// versions.h: what differs between the versions of PyTorch that the shim builds against.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <string_view>

namespace systolic {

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
