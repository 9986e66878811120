// scope.cpp: the settings in force on a thread, and how each op ends.
#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/engine.h>

#include <thread>

#include "shim/shim.h"
#include "shim/versions.h"

namespace systolic {

Defaults defaults;

namespace {

const c10::DebugInfoKind kKind = debug_info_kind();

// PyTorch hands its debug info, unlike a plain thread-local, to the threads that work for this one.
struct OverrideStack : c10::DebugInfoBase, std::enable_shared_from_this<OverrideStack> {
  std::thread::id owner = std::this_thread::get_id();
  int64_t works_for = user_thread();
  std::vector<Overrides> outer;
  Overrides current;
  bool is_permanent = false;
};

OverrideStack *find_stack() { return static_cast<OverrideStack *>(c10::ThreadLocalDebugInfo::get(kKind)); }

// Set while a backward pass's last callback runs, which belongs to no node.
thread_local int64_t thread_of_callback = 0;

OverrideStack *push_stack(const Overrides &inherited) {
  auto stack = std::make_shared<OverrideStack>();
  stack->current = inherited;
  c10::ThreadLocalDebugInfo::_push(kKind, stack);
  return stack.get();
}

// The profiler keeps its state in the same list and can only pop the newest entry. With ours at the bottom, a profile
// and a `with` block of ours may begin and end in any order on the thread that imported torch.
const bool kHasPermanentStack = push_stack({})->is_permanent = true;

}  // namespace

// Autograd's threads work for the thread that called backward(). If that has no stack to tell them so, it is taken to
// be the one that ran the forward pass.
int64_t user_thread() {
  if (const OverrideStack *stack = find_stack()) return stack->works_for;
  if (thread_of_callback) return thread_of_callback;
  auto node = torch::autograd::get_current_node();
  return static_cast<int64_t>(node ? node->thread_id() : at::RecordFunction::currentThreadId());
}

Overrides current_overrides() {
  const OverrideStack *stack = find_stack();
  return stack ? stack->current : Overrides{};
}

void enter_overrides(const Overrides &overrides) {
  OverrideStack *stack = find_stack();
  if (!stack || stack->owner != std::this_thread::get_id()) stack = push_stack(current_overrides());
  stack->outer.push_back(std::exchange(stack->current, overrides));
}

void leave_overrides() {
  OverrideStack *stack = find_stack();
  TORCH_CHECK(stack && stack->owner == std::this_thread::get_id() && !stack->outer.empty(),
              "a torch.tpu context manager must be left on the thread that entered it");
  stack->current = stack->outer.back();
  stack->outer.pop_back();
  if (!stack->outer.empty() || stack->is_permanent) return;
  try {
    c10::ThreadLocalDebugInfo::_pop(kKind);
  } catch (const c10::Error &) {
    stack->is_permanent = true;  // a profile that began inside the block lies on top of it
  }
}

std::function<void()> enter_capture(Capture *capture, Recorder *recorder) {
  OverrideStack *stack = find_stack();
  if (!stack || stack->owner != std::this_thread::get_id()) stack = push_stack(current_overrides());
  stack->is_permanent = true;
  auto set = [kept = stack->shared_from_this()](Capture *each_capture, Recorder *each_recorder) {
    auto fill = [&](Overrides &each) {
      std::tie(each.capture, each.recorder) = std::pair(each_capture, each_recorder);
    };
    fill(kept->current);
    std::ranges::for_each(kept->outer, fill);
  };
  set(capture, recorder);
  return [set] { set(nullptr, nullptr); };
}

static Pass current_pass() {
  if (torch::autograd::get_current_graph_task_id() < 0) return PASS_NONE;
  return c10::GradMode::is_enabled() ? PASS_RECOMPUTED : PASS_BACKWARD;
}

static Scope scope_for(const Overrides &overrides) {
  bool is_deterministic = at::globalContext().deterministicAlgorithms();
  const CompileOptions *options = overrides.options.value_or(defaults.options);
  if (is_deterministic && core_device) options = compile_options_deterministic(options, runtime_info()->platform);
  return {core_device,
          overrides.mode.value_or(defaults.mode),
          overrides.precision.value_or(defaults.precision),
          options,
          overrides.recorder,
          overrides.gathers,
          is_deterministic,
          overrides.is_spmd,
          (current_stream & kSparseStream) != 0,
          0,
          overrides.label,
          current_pass()};
}

Scope peek_scope() { return scope_for(current_overrides()); }

Scope current_scope() {
  if (!core_device) start_runtime();
  Overrides overrides = current_overrides();
  Scope scope = scope_for(overrides);
  if (overrides.is_offline) scope.site = current_site();
  return scope;
}

void check(Error *error) {
  std::unique_ptr<Error, void (*)(Error *)> owned(error, error_destroy);
  if (Event *events = events_take()) deliver_events(events);
  if (timeline_lacks_source()) timeline_set_source(current_source().c_str());
  if (!error) return;
  switch (error->kind) {
    case ERR_RUNTIME: C10_THROW_ERROR(Error, error->message);
    case ERR_VALUE: C10_THROW_ERROR(ValueError, error->message);
    case ERR_TYPE: C10_THROW_ERROR(TypeError, error->message);
    case ERR_INDEX: C10_THROW_ERROR(IndexError, error->message);
    case ERR_NOT_IMPLEMENTED: C10_THROW_ERROR(NotImplementedError, error->message);
    case ERR_LINALG: C10_THROW_ERROR(LinAlgError, error->message);
    case ERR_OUT_OF_MEMORY: C10_THROW_ERROR(OutOfMemoryError, error->message);
    case ERR_NEEDS_DATA: throw_needs_data(error->message);
    case ERR_DISTRIBUTED: C10_THROW_ERROR(DistBackendError, error->message);
    case ERR_INTERRUPTED: rethrow_interruption();
    case ERR_NEEDS_SELF_TEST:
    case ERR_INTERNAL:
      C10_THROW_ERROR(Error, c10::str(error->message, " (this is a bug in Systolic; please report it)"));
  }
}

void follow_backward(const Scope &scope) {
  static thread_local int followed = -1;
  if (scope.pass < PASS_BACKWARD || scope.recorder || scope.gathers) return;
  int backward = torch::autograd::get_current_graph_task_id();
  if (std::exchange(followed, backward) == backward) return;
  torch::autograd::Engine::get_default_engine().queue_callback([scope, thread = user_thread()] {
    thread_of_callback = thread;
    Error *error = graph_end_backward(&scope, c10::GradMode::is_enabled());
    thread_of_callback = 0;
    check(error);
  });
}

void end_op(const Scope &scope) {
  follow_backward(scope);
  check(graph_end_op(&scope));
}

}  // namespace systolic
