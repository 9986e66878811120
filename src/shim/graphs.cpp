// graphs.cpp: graphs that are captured and replayed, behind torch.accelerator.Graph and torch.tpu.TPUGraph.
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include <fstream>

#include "shim/recording.h"
#include "shim/versions.h"

namespace py = pybind11;

namespace systolic {

// What a replay does on the host, beside the core's call: it makes the random keys, and copies to and from pinned
// memory.
class Capture {
 public:
  std::string failure;

  Capture() { source_for(default_generator()); }

  // The generator moves on as it would in eager mode, so that restoring its state repeats a draw, which activation
  // checkpointing relies on. A replay makes each key from that distance.
  uint64_t draw(const at::Generator &generator) {
    std::lock_guard lock(mutex_);
    size_t source = source_for(generator);
    RandomState start = sources_[source].start, now = advance(generator, kOffsetOfOneKey);
    if (now.seed != start.seed) fail_capture(*this, "a generator's seed has changed; seed it before the capture");
    draws_.push_back({source, now.offset - start.offset});
    return draws_.size() - 1;
  }

  at::Tensor upload(const at::Tensor &pinned) {
    Overrides outside = current_overrides();
    outside.capture = nullptr;
    outside.recorder = nullptr;
    enter_overrides(outside);
    auto leave = c10::make_scope_exit(leave_overrides);
    std::lock_guard lock(mutex_);
    return uploads_.emplace_back(at::empty(pinned.sizes(), at::dtype(pinned.dtype()).device(kDevice)), pinned).first;
  }

  void download(const at::Tensor &pinned, const at::Tensor &from) {
    at::Tensor kept = from.detach().clone();
    std::lock_guard lock(mutex_);
    downloads_.emplace_back(pinned.detach(), std::move(kept));
  }

  // A capture draws nothing, so the generators go back to where they were.
  void end() {
    for (Source &source : sources_) {
      if (source.generator.current_seed() != source.start.seed) continue;
      // One that nothing else holds was made within the capture, as each eager run would make it anew.
      bool is_shared = source.generator.getIntrusivePtr().use_count() > 1;
      source.length = is_shared ? source.generator.get_offset() - source.start.offset : 0;
      source.generator.set_offset(source.start.offset);
    }
  }

  void replay(CapturedGraph *graph) const {
    for (const auto &[to, from] : uploads_) to.copy_(from.detach(), true);
    Replay replay = {this};
    for (const Source &source : sources_) replay.starts.push_back(advance(source.generator, source.length));
    Scope scope = current_scope();
    check(captured_graph_replay(&scope, graph, {key_for, &replay}));
    for (const auto &[to, from] : downloads_) to.copy_(from, true);
  }

 private:
  struct Source {
    at::Generator generator;
    RandomState start;
    uint64_t length = 0;
  };
  struct Draw {
    size_t source;
    uint64_t distance;
  };
  struct Replay {
    const Capture *own;
    c10::SmallVector<RandomState, 2> starts;
  };

  size_t source_for(const at::Generator &generator) {
    auto place = static_cast<size_t>(std::ranges::find(sources_, generator, &Source::generator) - sources_.begin());
    if (place == sources_.size()) sources_.push_back({generator, advance(generator, 0)});
    return place;
  }

  static uint64_t key_for(void *context, uint64_t recorded) {
    const auto &replay = *static_cast<const Replay *>(context);
    auto [source, distance] = replay.own->draws_[recorded];
    return random_key({replay.starts[source].seed, replay.starts[source].offset + distance});
  }

  std::mutex mutex_;  // for autograd's threads
  std::vector<Source> sources_;
  std::vector<Draw> draws_;
  std::vector<std::pair<at::Tensor, at::Tensor>> uploads_, downloads_;  // each has its target first
};

uint64_t next_random_key(const at::Generator &generator) {
  Capture *capture = current_overrides().capture;
  return capture ? capture->draw(generator) : random_key(advance(generator, kOffsetOfOneKey));
}

void fail_capture(Capture &capture, const char *message) {
  capture.failure = c10::str(current_source(), ": while a graph is being captured, ", message);
  TORCH_CHECK(false, capture.failure);
}

at::Tensor upload_at_each_replay(Capture &capture, const at::Tensor &pinned) { return capture.upload(pinned); }

void download_at_each_replay(Capture &capture, const at::Tensor &pinned, const at::Tensor &from) {
  capture.download(pinned, from);
}

namespace {

class Graph {
 public:
  Graph() = default;
  Graph(const Graph &) = delete;
  Graph &operator=(const Graph &) = delete;
  ~Graph() { reset(); }

  void capture_begin() {
    TORCH_CHECK(!capture_, "this graph has been captured already; call reset() first, or make a new one");
    Scope scope = current_scope();
    TORCH_CHECK(!scope.recorder, "a capture cannot begin within another, or while a function is being recorded");
    // The tensors that the capture borrows must not be waiting to be put back after a failure.
    check(graph_flush(&scope, CUT_RECORDING));
    check(graph_await_launches(&scope));
    // A cast that autocast has kept would be left out of the graph, and one that the graph makes holds no data yet.
    at::autocast::clear_cache();
    capture_ = std::make_shared<Capture>();
    recorder_ = systolic::capture_begin(scope.device);
    leave_ = enter_capture(capture_.get(), recorder_);
  }

  // After a failure this raises nothing more, which would hide the first error behind a second.
  void capture_end() {
    Scope scope = current_scope();
    TORCH_CHECK(recorder_ && scope.recorder == recorder_,
                "capture_end() must follow capture_begin(), on the same thread");
    if (!capture_->failure.empty()) {
      abandon();
      return;
    }
    stop_capturing();
    CapturedGraph *graph = nullptr;
    Error *error = systolic::capture_end(&scope, &graph);
    if (graph) graph_.reset(graph, captured_graph_destroy);
    if (error) capture_->failure = error->message;
    check(error);
  }

  void instantiate() {
    Scope scope = current_scope();
    check(captured_graph_compile(&scope, captured().get()));
  }

  void replay() {
    if (Capture *outer = current_overrides().capture)
      fail_capture(*outer, "no graph can be replayed; run that graph's ops in the capture instead");
    TORCH_CHECK(!peek_scope().recorder, "a graph cannot be replayed while a function is being recorded");
    // Another thread may reset the graph meanwhile.
    std::shared_ptr<CapturedGraph> graph = captured();
    std::shared_ptr<const Capture>(capture_)->replay(graph.get());
  }

  void reset() {
    if (recorder_) abandon();
    graph_.reset();
    capture_.reset();
  }

  // The plugin's allocator serves every graph, so a pool is only a name.
  c10::MempoolId_t pool() const { return {reinterpret_cast<uintptr_t>(this), 0}; }

  void debug_dump(const std::string &path) const {
    Text text = {};
    check(recording_print(captured_graph_recording(captured().get()), PRINT_PLAIN, nullptr, &text));
    std::ofstream file(path);
    file << take_string(text) << std::flush;
    TORCH_CHECK(file, "the graph could not be written to ", path, "; choose a file in a folder that is writable");
  }

 private:
  const std::shared_ptr<CapturedGraph> &captured() const {
    TORCH_CHECK(capture_ && !recorder_,
                "this graph has not been captured; call capture_begin() and capture_end() first");
    TORCH_CHECK(graph_, "this graph's capture failed; call reset() and capture it again. ", capture_->failure);
    return graph_;
  }

  Recorder *stop_capturing() {
    std::exchange(leave_, nullptr)();
    at::autocast::clear_cache();
    capture_->end();
    return std::exchange(recorder_, nullptr);
  }

  void abandon() { capture_abandon(stop_capturing()); }

  std::shared_ptr<Capture> capture_;
  std::shared_ptr<CapturedGraph> graph_;
  // These two are set for the length of the capture.
  Recorder *recorder_ = nullptr;
  std::function<void()> leave_;
};

#ifdef TORCH_HAS_GRAPH_REGISTRY
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  explicit AcceleratorGraph(const at::GraphImplArgs &) {}
  void capture_begin(c10::MempoolId_t, at::GraphCaptureMode) override { graph_.capture_begin(); }
  void capture_end() override { graph_.capture_end(); }
  void instantiate() override { graph_.instantiate(); }
  void replay() override { graph_.replay(); }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  // A graph can always be dumped.
  void enable_debug_mode() override {}
  void debug_dump(const std::string &path) override { graph_.debug_dump(path); }

 private:
  Graph graph_;
};
#endif

}  // namespace

void bind_graphs(py::module_ &m) {
#ifdef TORCH_HAS_GRAPH_REGISTRY
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kDevice.type(), false), [](const at::GraphImplArgs &args) {
    return std::make_unique<AcceleratorGraph>(args);
  });
#endif
  using Waits = py::call_guard<py::gil_scoped_release>;
  py::class_<Graph>(m, "Graph")
      .def(py::init())
      .def("capture_begin", &Graph::capture_begin, Waits())
      .def("capture_end", &Graph::capture_end, Waits())
      .def("instantiate", &Graph::instantiate, Waits())
      .def("replay", &Graph::replay, Waits())
      .def("reset", &Graph::reset)
      .def("pool", &Graph::pool)
      .def("debug_dump", &Graph::debug_dump);
  m.def("is_capturing", [] { return current_overrides().capture != nullptr; });
}

}  // namespace systolic
