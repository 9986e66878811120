// work.h: what a collective returns to c10d.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace systolic {

using Work = c10::intrusive_ptr<c10d::Work>;

// Complete once its parts are, which are transfers.
Work queued(std::vector<at::Tensor> results, std::vector<Work> parts = {});
// Complete once the tensor has been computed.
Work barrier_for(at::Tensor result);

}  // namespace systolic
