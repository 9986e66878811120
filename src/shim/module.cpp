// module.cpp: systolic._C, the bindings on which the Python package is built.
#include <ATen/core/CachingHostAllocator.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <set>

#include "shim/recording.h"

namespace py = pybind11;

namespace systolic {
namespace {

using OptionalText = std::optional<std::string>;

thread_local std::exception_ptr interruption;
std::atomic<bool> has_shut_down;
py::handle needs_data_type;

py::object python_function(const char *module, const char *name) { return py::module_::import(module).attr(name); }

// Running Python code is also what lets a signal's handler raise.
bool on_wait(double seconds, bool is_compiling) {
  if (has_shut_down) return true;
  py::gil_scoped_acquire gil;
  try {
    // The watcher of collectives needs the lines of the programs that this thread is waiting for.
    if (Event *events = events_take()) deliver_events(events);
    python_function("systolic._diagnostics.progress", "on_wait")(seconds, is_compiling);
    return true;
  } catch (const py::error_already_set &) {
    interruption = std::current_exception();
    return false;
  }
}

// Python ends a thread that asks for the GIL while it finalizes, by unwinding it, which inside a destructor aborts the
// process. That befalls daemon threads, and autograd's own if it is late in freeing the last backward pass.
void park_threads_that_python_ends() {
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (!Py_IsInitialized() && !std::current_exception() && gettid() != getpid()) pause();
    earlier();
  });
}

void shut_down(bool waits) {
  Scope scope = peek_scope();
  Error *error = waits ? graph_print_unraised(&scope) : nullptr;
  waits = waits && !error;
  error_destroy(error);
  has_shut_down = true;
  park_threads_that_python_ends();
  (waits ? graph_shutdown : graph_abandon)(scope.device);
}

const char *c_string(const OptionalText &text) { return text ? text->c_str() : nullptr; }

void configure_cache(const OptionalText &directory, int64_t max_bytes,
                     const std::optional<std::vector<std::string>> &worker) {
  std::vector<const char *> argv;
  for (size_t i = 0; worker && i < worker->size(); i++) argv.push_back((*worker)[i].c_str());
  argv.push_back(nullptr);
  check(cache_configure(c_string(directory), max_bytes, worker ? argv.data() : nullptr));
}

bool is_forked() { return core_device && !device_is_usable(core_device); }

py::dict stats() {
  GraphStats graph = graph_stats(core_device);
  CompileStats compiled = is_forked() ? CompileStats{} : executables_stats();
  using namespace py::literals;
  return py::dict("ops"_a = graph.ops, "launches"_a = graph.launches, "compiles"_a = compiled.compiles,
                  "compile_seconds"_a = compiled.compile_seconds, "disk_hits"_a = compiled.disk_hits,
                  "remote_hits"_a = compiled.remote_hits, "host_reads"_a = graph.host_reads,
                  "fallbacks"_a = fallback_count.load(), "checks"_a = compiled.checks,
                  "check_hits"_a = compiled.check_hits, "programs"_a = graph.programs,
                  "held_programs"_a = graph.held_programs, "pending_ops"_a = graph.pending_ops,
                  "padding_faults"_a = graph.padding_faults);
}

// Of the blocks, and of their bytes.
auto pinned_stats() {
  at::HostStats stats = at::getHostAllocator(kDevice.type())->get_stats();
  auto figures = [](const auto &stat) { return std::array{stat.current, stat.peak, stat.allocated, stat.freed}; };
  return std::pair(figures(stats.allocations), figures(stats.allocated_bytes));
}

void set_buckets(const std::optional<std::vector<int64_t>> &buckets) {
  check(graph_set_buckets(core_device, buckets ? static_cast<int>(buckets->size()) : -1,
                          buckets ? buckets->data() : nullptr));
}

const CompileOptions *with_options(const CompileOptions *options, const std::map<std::string, std::string> &added) {
  for (const auto &[key, value] : added) check(compile_options_with(options, key.c_str(), value.c_str(), &options));
  return options;
}

// The order of the dimensions, the tiles, and the bits of an element.
using LayoutFields = std::tuple<std::vector<int64_t>, std::vector<std::vector<int64_t>>, int>;

const UploadLayout *intern_layout(const LayoutFields &fields) {
  static std::map<LayoutFields, UploadLayout> layouts;
  const auto &[order, tiles, element_bits] = fields;
  TORCH_CHECK_VALUE(order.size() <= MAX_RANK, "a layout has at most ", MAX_RANK, " dimensions");
  std::vector<size_t> ranks;
  std::vector<int64_t> dims;
  for (const std::vector<int64_t> &tile : tiles) {
    ranks.push_back(tile.size());
    dims.insert(dims.end(), tile.begin(), tile.end());
  }
  const Tiling *tiling = tiling_intern({static_cast<int>(tiles.size()), ranks.data(), dims.data(), element_bits, {}});
  UploadLayout made = {std::ssize(order), {{}, tiling}};
  std::ranges::copy(order, made.layout.order);
  return &layouts.emplace(fields, made).first->second;
}

void enter(std::optional<int> mode, std::optional<int> precision, std::optional<bool> allows_fallback,
           const std::map<std::string, std::string> &options, const std::optional<LayoutFields> &upload_layout,
           bool gathers, bool is_offline, std::optional<bool> is_spmd, const OptionalText &label) {
  Overrides overrides = current_overrides();
  if (upload_layout) overrides.upload_layout = intern_layout(*upload_layout);
  overrides.gathers |= gathers;
  overrides.is_offline |= is_offline;
  if (is_spmd) overrides.is_spmd = *is_spmd;
  if (label) overrides.label = label_within(overrides.label, label->c_str());
  if (mode) overrides.mode = static_cast<EagerMode>(*mode);
  if (precision) overrides.precision = static_cast<Precision>(*precision);
  if (allows_fallback) overrides.allows_fallback = allows_fallback;
  if (!options.empty()) overrides.options = with_options(overrides.options.value_or(defaults.options), options);
  enter_overrides(overrides);
}

void define_kernel(const std::string &name, const OptionalText &for_host, const std::string &host_refusal,
                   const OptionalText &for_tpu, const std::string &tpu_refusal, const Tensors &examples) {
  std::vector<KernelResult> results;
  for (const at::Tensor &each : examples)
    results.push_back({core_dtype(each.scalar_type()), static_cast<int>(each.dim()), each.sizes().data()});
  UserKernel kernel = {name.c_str(),
                       {c_string(for_host), host_refusal.c_str()},
                       {c_string(for_tpu), tpu_refusal.c_str()},
                       static_cast<int>(results.size()),
                       results.data()};
  user_kernel_define(&kernel);
}

// Tells the core of a point in the program, unless there is no device to tell.
template <typename... Arguments>
void mark(Error *(*function)(const Scope *, Arguments...), Arguments... arguments) {
  Scope scope = peek_scope();
  if (device_is_usable(core_device)) check(function(&scope, arguments...));
}

std::vector<int64_t> device_attribute(const char *name) {
  std::vector<int64_t> values(MAX_RANK);
  values.resize(runtime_device_attribute(name, MAX_RANK, values.data()));
  return values;
}

py::object buffer_layout(const at::Tensor &tensor) {
  std::vector<int64_t> extents(MAX_RANK);
  BufferLayout layout = {};
  int rank = storage_layout(core_tensor(tensor).storage, extents.data(), &layout);
  if (rank < 0) return py::none();
  extents.resize(rank);
  Tiling tiling = layout.tiling ? *layout.tiling : Tiling{};
  std::vector<std::vector<int64_t>> tiles;
  for (int t = 0; t < tiling.tile_count; tiling.tile_dims += tiling.tile_ranks[t++])
    tiles.emplace_back(tiling.tile_dims, tiling.tile_dims + tiling.tile_ranks[t]);
  return py::make_tuple(extents, std::vector(layout.order, layout.order + rank), tiles, tiling.element_bits);
}

}  // namespace

void start_runtime() {
  py::gil_scoped_acquire gil;
  python_function("systolic._runtime.startup", "start")();
}

int current_site() {
  py::gil_scoped_acquire gil;
  return python_function("systolic._offline.sites", "current")().cast<int>();
}

std::string current_source() {
  py::gil_scoped_acquire gil;
  return python_function("systolic._runtime.profiling", "source")().cast<std::string>();
}

void report_compiled_graph(const Rehearsal &rehearsal) {
  py::gil_scoped_acquire gil;
  python_function("systolic._offline.tracing", "on_compiled_graph")(py::cpp_function(rehearsal));
}

void deliver_events(Event *first) {
  std::unique_ptr<Event, void (*)(Event *)> owned(first, events_destroy);
  if (has_shut_down) return;
  py::gil_scoped_acquire gil;
  py::list events;
  for (const Event *event = first; event; event = event->next) events.append(event_for_python(*event));
  python_function("systolic._diagnostics.explain", "on_events")(events);
}

void throw_needs_data(const char *message) {
  if (Capture *capture = current_overrides().capture) fail_capture(*capture, message);
  py::gil_scoped_acquire gil;
  py::set_error(needs_data_type, message);
  throw py::error_already_set();
}

void rethrow_interruption() { std::rethrow_exception(std::exchange(interruption, nullptr)); }

void check_signals() {
  if (!on_wait(0, false)) rethrow_interruption();
}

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

  needs_data_type = py::exception<void>(m, "NeedsDataError", PyExc_RuntimeError).release();

  m.def("register_table", register_table);
  m.def("row_call_counts", row_call_counts);
  m.def("shut_down", shut_down, Waits());
  m.def("is_started", [] { return core_device != nullptr; });
  m.def("is_forked", is_forked);
  m.def("place_in_slice", [] { return std::tuple(runtime_info()->device_place, runtime_info()->device_count); });
  m.def("device_attribute", device_attribute);
  m.def("set_device_alias", set_device_alias);
  m.def("configure_cache", configure_cache);
  m.def("stats", stats);
  m.def("set_memory_limit", [](int64_t bytes) { device_set_memory_limit(core_device, bytes); }, Waits());
  m.def("pinned_stats", pinned_stats);
  m.def("reset_pinned_peaks", [] { at::getHostAllocator(kDevice.type())->reset_peak_stats(); });
  m.def("reset_pinned_totals", [] { at::getHostAllocator(kDevice.type())->reset_accumulated_stats(); });
  m.def("held_sizes", [] {
    HeldSizes held = graph_held_sizes(core_device);
    std::unordered_set<int64_t> distinct(held.items, held.items + held.count);
    std::free(held.items);
    return distinct;
  });
  m.def("failure_count", [] {
    GraphStats now = graph_stats(core_device);
    return now.failures + now.out_of_memory;
  });
  m.def("settle", [] { check(device_is_usable(core_device) ? graph_settle_compiles(core_device) : nullptr); }, Waits());
  m.def("forget_programs", [] { device_forget_programs(core_device); });
  m.def("begin_optimizer_step", [](bool is_first) { mark(graph_begin_update, is_first); }, Waits());
  m.def("end_optimizer_step", [] { mark(graph_end_update); }, Waits());
  m.def("begin_compiled_graph", [](int role) { mark(graph_begin_compiled, static_cast<GraphRole>(role)); }, Waits());
  m.def("end_compiled_graph", [](int role) { mark(graph_end_compiled, static_cast<GraphRole>(role)); }, Waits());
  m.attr("GRAPH_ALONE") = static_cast<int>(GRAPH_ALONE);
  m.attr("GRAPH_BEGINS_STEP") = static_cast<int>(GRAPH_BEGINS_STEP);
  m.attr("GRAPH_JOINS_STEP") = static_cast<int>(GRAPH_JOINS_STEP);
  m.def("end_gathering", [] { end_op(current_scope()); }, Waits());
  m.def("define_kernel", define_kernel);
  m.def("sparse_cores", [] { return device_settings(current_scope().device)->target.sparse_cores; });
  m.attr("SPARSE_STREAM") = kSparseStream;
  m.def("await_launches", [] { mark(graph_await_launches); }, Waits());
  m.def("cut_for_collective", [] { mark(graph_flush, CUT_COLLECTIVE); }, Waits());
  m.def("cut_for_spmd", [] { mark(graph_flush, CUT_SPMD); }, Waits());

  m.attr("MODE_STRICT") = static_cast<int>(MODE_STRICT);
  m.attr("MODE_DEBUG") = static_cast<int>(MODE_DEBUG);
  m.attr("MODE_FUSE") = static_cast<int>(MODE_FUSE);
  m.def("enter", enter, py::arg("mode") = py::none(), py::arg("precision") = py::none(),
        py::arg("allows_fallback") = py::none(), py::arg("options") = py::dict(), py::arg("upload_layout") = py::none(),
        py::arg("gathers") = false, py::arg("is_offline") = false, py::arg("is_spmd") = py::none(),
        py::arg("label") = py::none());
  m.def("is_spmd", [] { return peek_scope().is_spmd; });
  m.def("leave", leave_overrides);
  m.def("mode", [] { return static_cast<int>(peek_scope().mode); });
  m.def("precision", [] { return static_cast<int>(peek_scope().precision); });
  m.def("set_default_mode", [](int mode) { defaults.mode = static_cast<EagerMode>(mode); });
  m.def("set_default_fallback", [](bool allows) { defaults.allows_fallback = allows; });
  m.def("set_default_precision", [](int precision) { defaults.precision = static_cast<Precision>(precision); });
  m.def("set_default_options",
        [](const std::map<std::string, std::string> &options) { defaults.options = with_options(nullptr, options); });
  m.def("default_generator", [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator())); });

  m.def("arm_fault", [](int kind, int64_t nth) { return fault_arm(static_cast<FaultKind>(kind), nth); });
  m.def(
      "upload",
      [](const at::Tensor &to, const at::Tensor &from, DimSet padded) { upload(to, from, {padded, ~padded, 0, true}); },
      Waits());
  m.def("mark_parameter", mark_parameter);
  m.def("mark_dims", mark_dims, Waits());
  m.def("set_buckets", set_buckets, Waits());
  m.attr("NO_BUCKETS") = static_cast<int>(NO_BUCKETS);
  m.def("buffer_layout", buffer_layout);
  bind_events(m);
  bind_platforms(m, on_wait);
  bind_recordings(m);
  bind_compiled_graph(m);
  bind_graphs(m);
  bind_functionalization(m);
  bind_alerts(m);
  bind_dlpack(m);
  bind_offline(m);
  bind_profiler(m);
  bind_process_group(m);
}

}  // namespace systolic
