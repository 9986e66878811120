// module.cpp: systolic._C, the bindings on which the Python package is built.
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include <set>

#include "shim/shim.h"

extern "C" {
#include "cache/executable.h"
#include "pjrt/check.h"
}

namespace py = pybind11;

namespace systolic {
namespace {

using Tensors = std::vector<at::Tensor>;
using OptionalText = std::optional<std::string>;

thread_local std::exception_ptr interruption;
std::atomic<bool> has_shut_down;

py::object python_function(const char *module, const char *name) { return py::module_::import(module).attr(name); }

// Running Python code is also what lets a signal's handler raise.
bool on_wait(double seconds, bool is_compiling) {
  if (has_shut_down) return true;
  py::gil_scoped_acquire gil;
  try {
    python_function("systolic._progress", "on_wait")(seconds, is_compiling);
    return true;
  } catch (const py::error_already_set &) {
    interruption = std::current_exception();
    return false;
  }
}

const char *c_string(const OptionalText &text) { return text ? text->c_str() : nullptr; }

void configure_cache(const OptionalText &directory, int64_t max_bytes,
                     const std::optional<std::vector<std::string>> &worker) {
  std::vector<const char *> argv;
  for (size_t i = 0; worker && i < worker->size(); i++) argv.push_back((*worker)[i].c_str());
  argv.push_back(nullptr);
  check(cache_configure(c_string(directory), max_bytes, worker ? argv.data() : nullptr));
}

py::dict stats() {
  GraphStats graph = graph_stats();
  CompileStats compiled = graph_is_forked() ? CompileStats{} : executables_stats();
  using namespace py::literals;
  return py::dict("ops"_a = graph.ops, "launches"_a = graph.launches, "compiles"_a = compiled.compiles,
                  "compile_seconds"_a = compiled.compile_seconds, "disk_hits"_a = compiled.disk_hits,
                  "remote_hits"_a = compiled.remote_hits, "host_reads"_a = graph.host_reads,
                  "fallbacks"_a = fallback_count.load(), "checks"_a = compiled.checks,
                  "check_hits"_a = compiled.check_hits, "programs"_a = graph.programs,
                  "held_programs"_a = graph.held_programs, "pending_ops"_a = graph.pending_ops,
                  "padding_faults"_a = graph.padding_faults);
}

const CompileOptions *with_options(const CompileOptions *options, const std::map<std::string, std::string> &added) {
  for (const auto &[key, value] : added) check(compile_options_with(options, key.c_str(), value.c_str(), &options));
  return options;
}

void enter(std::optional<int> mode, std::optional<int> precision, std::optional<bool> allows_fallback,
           const std::map<std::string, std::string> &options, const std::optional<std::vector<int64_t>> &upload_order) {
  static std::set<std::vector<int64_t>> orders;
  Overrides overrides = current_overrides();
  if (upload_order) overrides.upload_order = &*orders.insert(*upload_order).first;
  if (mode) overrides.mode = static_cast<EagerMode>(*mode);
  if (precision) overrides.precision = static_cast<Precision>(*precision);
  if (allows_fallback) overrides.allows_fallback = allows_fallback;
  if (!options.empty()) overrides.options = with_options(peek_scope().options, options);
  enter_overrides(overrides);
}

std::vector<::Tensor> core_tensors(const Tensors &tensors) {
  std::vector<::Tensor> converted;
  std::ranges::transform(tensors, std::back_inserter(converted), [](const at::Tensor &t) { return core_tensor(t); });
  return converted;
}

struct RecordedFunction {
  std::unique_ptr<Recording, void (*)(Recording *)> recording;

  void run(const Tensors &inputs, const Tensors &outputs) const {
    Scope scope = current_scope();
    check(recording_run(&scope, recording.get(), static_cast<int>(inputs.size()), core_tensors(inputs).data(),
                        core_tensors(outputs).data(), [] { return next_random_key(default_generator()); }));
  }
  std::string stablehlo() const {
    Scope scope = current_scope();
    Text text = {};
    check(recording_print(&scope, recording.get(), &text));
    return std::unique_ptr<char, void (*)(void *)>(text_take(&text), std::free).get();
  }
};

// function takes a placeholder like each example, and returns the output tensors.
RecordedFunction record(const py::function &function, const Tensors &examples) {
  std::unique_ptr<Recorder, void (*)(Recorder *)> recorder(recorder_create(current_scope().recorder), recorder_destroy);
  Overrides overrides = current_overrides();
  overrides.recorder = recorder.get();
  enter_overrides(overrides);
  auto leave = c10::make_scope_exit(leave_overrides);
  Tensors placeholders;
  for (const at::Tensor &example : examples) {
    View view = {core_dtype(example.scalar_type()), static_cast<int>(example.dim()), example.sizes().data(),
                 example.strides().data()};
    ::Storage *storage = nullptr;
    check(recorder_add_placeholder(recorder.get(), &view, &storage));
    placeholders.push_back(wrap(storage, view));
  }
  auto outputs = function(placeholders).cast<Tensors>();
  Scope scope = current_scope();
  Recording *recording = nullptr;
  check(recorder_finish(&scope, static_cast<int>(outputs.size()), core_tensors(outputs).data(), &recording));
  return {{recording, recording_destroy}};
}

py::object buffer_layout(const at::Tensor &tensor) {
  std::vector<int64_t> extents(MAX_RANK), order(MAX_RANK);
  int rank = storage_layout(core_tensor(tensor).storage, extents.data(), order.data());
  if (rank < 0) return py::none();
  extents.resize(rank);
  order.resize(rank);
  return py::make_tuple(extents, order);
}

}  // namespace

void start_runtime() {
  py::gil_scoped_acquire gil;
  python_function("systolic._runtime", "start")();
}

void deliver_events(Event *first) {
  std::unique_ptr<Event, void (*)(Event *)> owned(first, events_destroy);
  if (has_shut_down) return;
  py::gil_scoped_acquire gil;
  py::list events;
  for (const Event *event = first; event; event = event->next)
    events.append(py::make_tuple(static_cast<int>(event->kind), event->reason, event->amount, event->program,
                                 static_cast<const char *>(event->detail),
                                 static_cast<const char *>(event->stablehlo)));
  python_function("systolic._explain", "on_events")(events);
}

void rethrow_interruption() { std::rethrow_exception(std::exchange(interruption, nullptr)); }

PYBIND11_MODULE(_C, m) {
  using Waits = py::call_guard<py::gil_scoped_release>;
  py::register_local_exception_translator(
      [](std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
        try {
          std::rethrow_exception(thrown);
        } catch (const c10::Error &) {
          torch::translate_exception_to_python(thrown);
        }
      });

  m.def("register_table", register_table);
  m.def("row_call_counts", row_call_counts);
  m.def("start", [](const std::string &plugin, bool checks_indices, bool emulates_precision, int64_t memory_limit) {
    check(graph_start(plugin.c_str(), {checks_indices, emulates_precision}, memory_limit, on_wait));
  });
  m.def("shut_down", [](bool waits) { has_shut_down = true, (waits ? graph_shutdown : graph_abandon)(); }, Waits());
  m.def("is_started", graph_is_started);
  m.def("is_forked", graph_is_forked);
  m.def("runtime_info",
        [] { return std::tuple(runtime_info()->platform, runtime_info()->device_kind, graph_memory_limit()); });
  m.def("configure_cache", configure_cache);
  m.def("configure_checks", [](const OptionalText &targets, const OptionalText &worker, const OptionalText &libtpu) {
    check(check_configure(c_string(targets), c_string(worker), c_string(libtpu)));
  });
  m.def("stats", stats);
  m.def("settle", [] { check(graph_is_started() && !graph_is_forked() ? graph_settle_compiles() : nullptr); }, Waits());
  m.def("forget_programs", graph_forget_programs);
  m.def("set_verbose", events_set_verbose);
  m.def(
      "end_optimizer_step",
      [] {
        Scope scope = peek_scope();
        if (graph_is_started() && !graph_is_forked() && !scope.recorder) check(graph_flush(&scope, CUT_OPTIMIZER));
      },
      Waits());

  m.attr("MODE_STRICT") = static_cast<int>(MODE_STRICT);
  m.attr("MODE_DEBUG") = static_cast<int>(MODE_DEBUG);
  m.attr("MODE_FUSE") = static_cast<int>(MODE_FUSE);
  m.def("enter", enter, py::arg("mode") = py::none(), py::arg("precision") = py::none(),
        py::arg("allows_fallback") = py::none(), py::arg("options") = py::dict(), py::arg("upload_order") = py::none());
  m.def("leave", leave_overrides);
  m.def("mode", [] { return static_cast<int>(peek_scope().mode); });
  m.def("precision", [] { return static_cast<int>(peek_scope().precision); });
  m.def("set_default_mode", [](int mode) { defaults.mode = static_cast<EagerMode>(mode); });
  m.def("set_default_precision", [](int precision) { defaults.precision = static_cast<Precision>(precision); });
  m.def("set_default_options",
        [](const std::map<std::string, std::string> &options) { defaults.options = with_options(nullptr, options); });
  m.def("default_generator", [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator())); });

  m.def("upload", upload, Waits());
  m.def("buffer_layout", buffer_layout);
  m.def("record", record);
  py::class_<RecordedFunction>(m, "RecordedFunction")
      .def("run", &RecordedFunction::run, Waits())
      .def("stablehlo", &RecordedFunction::stablehlo, Waits());
}

}  // namespace systolic
