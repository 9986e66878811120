#include "shim/work.h"

#include <c10/core/Event.h>

#include <thread>

#include "shim/shim.h"

namespace systolic {
namespace {

using Milliseconds = std::chrono::milliseconds;
using Tensors = std::vector<at::Tensor>;

// Running out of time breaks nothing, so the wait may be repeated.
void wait_for_device(Milliseconds timeout) {
  Scope scope = current_scope();
  auto deadline = std::chrono::steady_clock::now() + timeout;
  for (bool is_idle = scope.recorder; !is_idle; std::this_thread::sleep_for(Milliseconds(1))) {
    TORCH_CHECK_WITH(DistBackendError, std::chrono::steady_clock::now() < deadline,
                     "the collective has not ended within ", timeout.count(),
                     " ms; the group's own timeout will name any rank that is missing");
    check_signals();
    check(graph_query(&scope, &is_idle));
  }
  if (!scope.recorder) check(graph_synchronize(&scope));
}

// Whatever uses the results comes after the collective in the queue, so only a barrier has anything to wait for.
class Queued final : public c10d::Work {
 public:
  Queued(Tensors results, std::vector<systolic::Work> parts) : results_(std::move(results)), parts_(std::move(parts)) {}

  bool isCompleted() override { return std::ranges::all_of(parts_, &c10d::Work::isCompleted); }
  Tensors result() override { return results_; }

  bool wait(Milliseconds timeout) override {
    for (const auto &part : parts_) part->wait(timeout);
    if (timeout.count() > 0) wait_for_device(timeout);
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
  std::vector<systolic::Work> parts_;
};

class Barrier final : public c10d::Work {
 public:
  explicit Barrier(at::Tensor result) : result_(std::move(result)) { reached_.recordOnce(kStream); }
  bool isCompleted() override { return reached_.query() && wait(kNoTimeout); }
  bool wait(Milliseconds timeout) override {
    if (timeout.count() > 0) wait_for_device(timeout);
    return result_.cpu().defined();
  }

 private:
  static inline const c10::Stream kStream{c10::Stream::DEFAULT, kDevice};
  at::Tensor result_;
  c10::Event reached_{kDevice.type()};
};

}  // namespace

Work queued(Tensors results, std::vector<Work> parts) {
  return c10::make_intrusive<Queued>(std::move(results), std::move(parts));
}

Work barrier_for(at::Tensor result) { return c10::make_intrusive<Barrier>(std::move(result)); }

}  // namespace systolic
