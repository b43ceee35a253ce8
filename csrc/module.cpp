// The Python bindings. Tensors are read through their Python methods, so libtorch is not linked.
#include <linux/mempolicy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <optional>
#include <unordered_map>

#include "bytes.h"
#include "decode_loop.h"
#include "thread_pool.h"

namespace py = pybind11;

namespace atomlike {
namespace {

// Looking up an attribute is several times faster with an interned name. The names are never freed.
py::object attribute(py::handle owner, const std::string& name) {
  static auto* interned = new std::unordered_map<std::string, py::handle>;
  py::handle& key = (*interned)[name];
  if (!key) key = PyUnicode_InternFromString(name.c_str());
  return py::getattr(owner, key);
}

Type type_of(py::handle dtype) {
  static auto* types = new std::unordered_map<PyObject*, Type>;
  if (auto known = types->find(dtype.ptr()); known != types->end()) return known->second;
  static const std::map<std::string, Type> names = {
      {"torch.float32", Type::kFloat32}, {"torch.bfloat16", Type::kBFloat16},
      {"torch.float16", Type::kFloat16}, {"torch.float8_e4m3fn", Type::kFloat8},
      {"torch.int8", Type::kInt8},       {"torch.uint8", Type::kUInt8},
      {"torch.int32", Type::kInt32}};
  std::string name = py::str(dtype);
  if (!names.count(name)) throw std::invalid_argument("the CPU kernels do not take " + name);
  return (*types)[dtype.ptr()] = names.at(name);
}

View view_of(py::handle tensor) {
  View view;
  if (tensor.is_none()) return view;
  py::tuple shape = attribute(tensor, "shape"), stride = attribute(tensor, "stride")();
  if (shape.size() > 4) throw std::invalid_argument("the CPU kernels take at most four axes");
  view.data = reinterpret_cast<void*>(attribute(tensor, "data_ptr")().cast<uintptr_t>());
  view.type = type_of(attribute(tensor, "dtype"));
  view.dims = shape.size();
  for (int axis = 0; axis < view.dims; ++axis) {
    view.shape[axis] = shape[axis].cast<int64_t>();
    view.stride[axis] = stride[axis].cast<int64_t>();
  }
  return view;
}

class PythonCall final : public Call {
 public:
  explicit PythonCall(py::handle call) : call_(call) {}

  View any(const std::string& name) const override {
    View view = view_of(field(name));
    if (view && view.width() > 1 && view.stride[view.dims - 1] != 1)
      throw std::invalid_argument(name + " must be contiguous along its last axis");
    return view;
  }
  std::vector<View> list(const std::string& name) const override {
    std::vector<View> views;
    for (py::handle tensor : field(name)) views.push_back(view_of(tensor));
    return views;
  }
  double number(const std::string& name) const override {
    py::object value = field(name);
    return value.is_none() ? NAN : value.cast<double>();
  }
  std::string text(const std::string& name) const override { return py::str(field(name)); }

 private:
  py::object field(const std::string& name) const {
    py::object value = py::reinterpret_borrow<py::object>(call_);
    for (size_t start = 0, dot = 0; dot != std::string::npos; start = dot + 1)
      value = attribute(value, name.substr(start, (dot = name.find('.', start)) - start));
    return value;
  }
  py::handle call_;
};

struct Program {
  explicit Program(py::tuple python_calls) : calls(std::move(python_calls)) {
    for (py::handle python_call : calls) {
      PythonCall call(python_call);
      tasks.push_back(op_registry().at(call.text("name"))(call));
    }
  }

  py::tuple calls;  // keeps the tensors alive
  Tasks tasks;
};

// A job that is not an op, such as packing a weight, has only `writes`.
int num_rows(py::handle call) {
  if (py::hasattr(call, "num_rows")) return attribute(call, "num_rows").cast<int>();
  return PythonCall(call).any(py::str(attribute(call, "writes")[py::int_(0)])).shape[0];
}

void run_one(ThreadPool& pool, py::handle call) {
  int num_tokens = num_rows(call);
  Program program(py::make_tuple(call));
  py::gil_scoped_release unlocked;
  pool.run(program.tasks, num_tokens, nullptr);
}

// Returns the tokens, and with `timed` the timestamps of each step that it has run. With several ranks,
// `vote` is the one call of an `Agreement`.
auto run_loop(DecodeLoop& loop, ThreadPool& pool, const Program& step, bool timed, int max_steps,
              const std::vector<std::string>& stop_ids, const std::vector<float>& uniforms,
              const py::buffer& last_start, const std::vector<int>& descriptors, const Program* vote) {
  std::optional<Agreement> agreement;
  if (vote) agreement.emplace(Agreement{vote->tasks, PythonCall(vote->calls[0]).floats("out")});
  py::buffer_info seconds = last_start.request();
  Interrupts interrupts(static_cast<double*>(seconds.ptr), descriptors);
  std::vector<int64_t> timestamps;
  py::gil_scoped_release unlocked;
  auto tokens = loop.run(pool, step.tasks, max_steps, stop_ids, uniforms, interrupts,
                         agreement ? &*agreement : nullptr, timed ? &timestamps : nullptr);
  return std::pair(tokens, timestamps);
}

// Pages of this range that are first written from now on come from the NUMA node, while it has room.
void prefer_node(uintptr_t address, size_t bytes, int node) {
  std::vector<uint64_t> nodes(node / 64 + 1);
  nodes.back() = uint64_t(1) << node % 64;
  if (syscall(SYS_mbind, address, bytes, MPOL_PREFERRED, nodes.data(), nodes.size() * 64 + 1, 0) == 0) return;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> best_first;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    best_first.push_back("avx512");
  if (avx2) best_first.push_back("avx2");
#endif
  best_first.push_back("portable");
  return best_first;
}

}  // namespace
}  // namespace atomlike

PYBIND11_MODULE(MODULE_NAME, module) {
  using namespace atomlike;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<Program>(module, "Program", py::module_local()).def(py::init<py::tuple>());
  py::class_<Tuning>(module, "Tuning", py::module_local())
      .def_readwrite("prefetch_bytes", &Tuning::prefetch_bytes)
      .def_readwrite("prefetch_to_l1", &Tuning::prefetch_to_l1)
      .def_readwrite("byte_dots", &Tuning::byte_dots);
  py::class_<ThreadPool>(module, "ThreadPool", py::module_local())
      .def(py::init<int>())
      .def_property_readonly("tuning", &ThreadPool::tuning)
      .def("bind", &ThreadPool::bind)
      .def("run_one", &run_one)
      .def(
          "run",
          [](ThreadPool& pool, const Program& program, int num_tokens) {
            pool.run(program.tasks, num_tokens, nullptr);
          },
          Unlocked())
      .def(
          "run_timed",
          [](ThreadPool& pool, const Program& program, int num_tokens) {
            std::vector<int64_t> timestamps;
            pool.run(program.tasks, num_tokens, &timestamps);
            return timestamps;
          },
          Unlocked());
  module.attr("has_fast_look_up") = kFastLookUp;
  module.attr("has_bf16_dot") = cpu_has_bf16_dot();
  py::class_<DecodeLoop>(module, "DecodeLoop", py::module_local())
      .def(py::init([](py::object inputs) { return DecodeLoop(PythonCall(inputs)); }), py::keep_alive<1, 2>())
      .def("run", &run_loop, py::arg("pool"), py::arg("step"), py::arg("timed"), py::arg("max_steps"),
           py::arg("stop_ids"), py::arg("uniforms"), py::arg("last_start"), py::arg("descriptors"),
           py::arg("vote") = py::none());
  module.def("prefer_node", &prefer_node);
  module.def("supported_isas", &supported_isas);
  module.def("ops", [] {
    std::vector<std::string> names;
    for (const auto& [name, factory] : op_registry()) names.push_back(name);
    return names;
  });
}
