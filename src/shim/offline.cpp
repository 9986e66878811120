// offline.cpp: compiles for a TPU that is not here, as Python sees them.
#include <c10/util/ScopeExit.h>

#include "shim/recording.h"

extern "C" {
#include "cache/build.h"
}

namespace py = pybind11;

namespace systolic {
namespace {

// It borrows from itself, so it is never copied.
struct Job {
  Job(std::string stablehlo, const char *target, int device_count) : program(std::move(stablehlo)) {
    const CompileOptions *options = compile_options_for_compiled_graph(peek_scope().options);
    check(check_prepare_job(target, &text, compile_options_across(options, device_count), &job));
    available = offline_target_device_count(job.target);
    TORCH_CHECK_VALUE(!device_count || device_count == available, "the step's collectives span ", device_count,
                      " ranks, but ", target, " has ", available,
                      " devices; choose a target of that size, or change world_size");
    if (!device_count) job.target = offline_target_one_chip(job.target);
  }
  std::string program;
  Text text = {program.data(), program.size()};
  OfflineJob job = {};
  int available = 0;
};

py::dict analyze(const Job &own) {
  Message reply = {};
  auto destroy = c10::make_scope_exit([&] { message_destroy(&reply); });
  (py::gil_scoped_release(), offline_compile(&own.job, FIELD_FIGURES, &reply));
  py::dict fields;
  size_t count = 0;
  for (const char *name : {FIELD_REFUSAL, FIELD_FAILURE, FIELD_FIGURES, FIELD_OPTIMIZED})
    if (const char *bytes = message_field(&reply, name, &count)) fields[name] = py::bytes(bytes, count);
  return fields;
}

}  // namespace

void bind_offline(py::module_ &m) {
  using Waits = py::call_guard<py::gil_scoped_release>;
  py::class_<Job>(m, "OfflineJob")
      .def(py::init<std::string, const char *, int>(), py::arg("stablehlo"), py::arg("target"),
           py::arg("device_count") = 0)
      .def_property_readonly("chip", [](const Job &own) { return offline_target_one_chip(own.job.target)->name; })
      .def_readonly("target_device_count", &Job::available)
      .def("analyze", analyze)
      .def(
          "store",
          [](const Job &own) {
            bool was_known = false;
            check(build_ahead(own.job, &was_known));
          },
          Waits());
  m.def("interrupt_offline_jobs", [] { workers_suspend(), workers_resume(); }, Waits());
}

}  // namespace systolic
