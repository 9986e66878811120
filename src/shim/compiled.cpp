// compiled.cpp: the call of a compiled graph, which finds the recording for its arguments and runs it.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <list>

#include <torch/csrc/autograd/function.h>

#include "shim/recording.h"

namespace py = pybind11;

namespace systolic {
namespace {

// One for each set of sizes. A call with others records the graph again, but finds its program.
constexpr size_t kMostRecordings = 512;

void hash_scalar(py::handle value, Hasher *key) {
  hash_word(key, reinterpret_cast<uintptr_t>(Py_TYPE(value.ptr())));
  if (PyFloat_Check(value.ptr()))
    hash_word(key, std::bit_cast<uint64_t>(value.cast<double>()));
  else if (PyLong_Check(value.ptr()))
    hash_int(key, value.cast<int64_t>());
  else
    TORCH_CHECK_TYPE(value.is_none(), "a compiled graph cannot take an argument of type ",
                     Py_TYPE(value.ptr())->tp_name);
}

// The GIL guards it.
class CompiledGraph {
 public:
  // The arguments are tensors on the device, numbers or None. Returns None if there is no recording for them.
  py::object call(const py::sequence &arguments) {
    Tensors tensors;
    auto found = places_.find(key_for(arguments, tensors));
    if (found == places_.end()) return py::none();
    recent_.splice(recent_.begin(), recent_, found->second);
    std::shared_ptr<const Recorded> recorded = found->second->second;
    return recorded->call(tensors);
  }

  // Returns the key, which also fixes the layouts that a recording's placeholders will mirror.
  std::pair<uint64_t, uint64_t> key(const py::sequence &arguments) {
    Tensors tensors;
    return key_for(arguments, tensors);
  }

  void add(std::pair<uint64_t, uint64_t> key, std::shared_ptr<Recorded> recorded) {
    if (places_.contains(key)) return;
    places_[key] = recent_.emplace(recent_.begin(), key, std::move(recorded));
    if (recent_.size() <= kMostRecordings) return;
    places_.erase(recent_.back().first);
    recent_.pop_back();
  }

 private:
  using Key = std::pair<uint64_t, uint64_t>;
  using List = std::list<std::pair<Key, std::shared_ptr<const Recorded>>>;

  static Key key_for(const py::sequence &arguments, Tensors &tensors) {
    Hasher key = {};
    hash_int(&key, static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    c10::SmallVector<Tensor, 8> views;
    for (py::handle argument : arguments) {
      if (THPVariable_Check(argument.ptr()))
        views.push_back(core_tensor(tensors.emplace_back(THPVariable_Unpack(argument.ptr()))));
      else
        hash_scalar(argument, &key);
    }
    Scope scope = current_scope();
    follow_backward(scope);
    check(recording_key(&scope, static_cast<int>(views.size()), views.data(), &key));
    auto [low, high] = hash_finish(&key);
    return {low, high};
  }

  List recent_;  // newest first
  std::map<Key, List::iterator> places_;
};

}  // namespace

void bind_compiled_graph(py::module_ &m) {
  // DDP puts its hooks on the node that accumulates a gradient, where Python cannot see them.
  m.def("accumulator_has_hooks", [](const at::Tensor &tensor) {
    auto node = torch::autograd::impl::try_get_grad_accumulator(tensor);
    return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
  });
  py::class_<CompiledGraph>(m, "CompiledGraph")
      .def(py::init())
      .def("call", &CompiledGraph::call)
      .def("key", &CompiledGraph::key)
      .def("add", &CompiledGraph::add);
}

}  // namespace systolic
