#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "base/memo.h"
#include "base/policy.h"
#include "device/captured_graph.h"
#include "ops/composition.h"
#include "ops/translation.h"
#include "python/bindings.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

using device::CapturedGraph;
using device::Tensors;

// The captured graphs of one part of a compiled graph, by the signatures of its arguments.
class Replays {
 public:
  Replays(c10::DeviceIndex device, bool whole_storages, bool taped)
      : device_(device), whole_storages_(whole_storages), taped_(taped) {}

  /// Its tensors, as a captured graph takes them.
  Tensors inputs(const py::sequence& arguments) const {
    Tensors tensors;
    for (const py::handle argument : arguments) {
      if (!THPVariable_Check(argument.ptr())) continue;
      const at::Tensor& tensor = THPVariable_Unpack(argument.ptr());
      const bool stays = device::on_device(tensor) || (tensor.is_cpu() && tensor.dim() == 0);
      tensors.push_back(stays ? tensor : tensor.to(at::Device(device::kDeviceType, device_)));
    }
    return tensors;
  }

  /// Each tensor among `results` stands for the next of the captured graph's outputs.
  void add(const py::sequence& arguments, std::shared_ptr<const CapturedGraph> captured_graph,
           const py::sequence& results) {
    Entry entry{std::move(captured_graph)};
    for (const py::handle result : results) {
      entry.results.push_back(THPVariable_Check(result.ptr())
                                  ? py::object()
                                  : py::reinterpret_borrow<py::object>(result));
    }
    entries_.insert(key(arguments, inputs(arguments)), std::make_shared<Entry>(std::move(entry)));
  }

  /// None if these arguments are new.
  py::object run(const py::sequence& arguments) {
    const Tensors tensors = inputs(arguments);
    const auto* found = entries_.find(key(arguments, tensors));
    if (found == nullptr) return py::none();
    const std::shared_ptr<const Entry> entry = *found;
    Tensors outputs;
    {
      const py::gil_scoped_release without_gil;
      outputs = (*entry->captured_graph)(tensors, taped_);
    }
    py::list results(entry->results.size());
    auto next = outputs.begin();
    for (size_t i = 0; i < entry->results.size(); ++i) {
      results[i] = entry->results[i] ? entry->results[i] : py::cast(std::move(*next++));
    }
    return results;
  }

 private:
  struct Entry {
    std::shared_ptr<const CapturedGraph> captured_graph;
    std::vector<py::object> results;  // null for a tensor
  };

  Digest key(const py::sequence& arguments, const Tensors& tensors) const {
    Digest key = CapturedGraph::signature(tensors, whole_storages_, taped_);
    for (const py::handle argument : arguments) {
      if (!THPVariable_Check(argument.ptr())) key.add(py::repr(argument).cast<std::string_view>());
    }
    return key;
  }

  c10::DeviceIndex device_;
  bool whole_storages_, taped_;
  Memo<std::shared_ptr<const Entry>> entries_{policy::kCapturedSignatures};
};

// Python's object may outlive the capture, which ends with its `with` block.
struct CaptureBlock {
  std::unique_ptr<device::Capturing> capturing;
  bool needed_values = false;

  device::Capturing& open() const {
    require(capturing != nullptr, "the capture has ended");
    return *capturing;
  }
};

// The text, how many random words its last argument has, and the errors that its last result
// selects.
std::tuple<std::string, size_t, std::vector<std::string>> export_text(
    const CapturedGraph& captured_graph, bool draws) {
  ops::Target target = ops::tpu_target("");
  target.runs_mosaic = runtime::Runtime::get().target().runs_mosaic;
  target.overwrites_early = true;  // JAX may run it on the CPU
  const trace::CapturedOperation& captured = captured_graph.captured();
  ops::Translation translation(target);
  for (uint32_t i = 0; i < captured.scalars.size(); ++i) {
    if (captured.scalars[i].source == 0 || !draws)
      translation.fix_scalar(i, captured.scalars[i].value);
  }
  hlo::Values results = ops::lower_alone(*captured.operation, translation);
  std::vector<std::string> faults;
  for (const Error& fault : translation.faults()) faults.emplace_back(fault.what());
  if (!faults.empty()) results.push_back(translation.flag());
  const hlo::Builder& builder = translation.builder();
  const size_t words = translation.packing().uses().size();
  // Attention takes a key even without dropout.
  if (words > 0 && !builder.needed(results)[builder.function({}).arguments.back().id()]) {
    return export_text(captured_graph, false);
  }
  return {builder.text(results), words, faults};
}

using Signatures = std::vector<std::pair<at::ScalarType, hlo::Dims>>;

std::vector<hlo::Type> hlo_types(const Signatures& signatures) {
  std::vector<hlo::Type> types;
  for (const auto& [dtype, dims] : signatures) types.push_back({device::to_dtype(dtype), dims});
  return types;
}

struct ModuleCall {
  std::shared_ptr<const ops::Operation> operation;
};

}  // namespace

void bind_captures(py::module_& m) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<CapturedGraph, std::shared_ptr<CapturedGraph>>(m, "CapturedGraph")
      .def_static("branch", &CapturedGraph::branch, without_gil)
      .def_static("loop", &CapturedGraph::loop, without_gil)
      .def("writes_inputs", &CapturedGraph::writes_inputs)
      .def("constants", &CapturedGraph::constants, without_gil)
      .def(
          "export", [](const CapturedGraph& self) { return export_text(self, true); }, without_gil);

  py::class_<CaptureBlock>(m, "Capture")
      .def(py::init(
          [](c10::DeviceIndex device, std::string name, const Tensors& inputs, bool whole) {
            return CaptureBlock{
                std::make_unique<device::Capturing>(device, std::move(name), inputs, whole)};
          }))
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__",
           [](CaptureBlock& self, const py::args&) {
             self.needed_values = self.open().capture().needed_values;
             self.capturing.reset();
           })
      .def_readonly("needed_values", &CaptureBlock::needed_values)
      .def("placeholders", [](const CaptureBlock& self) { return self.open().placeholders(); })
      .def(
          "finish",
          [](const CaptureBlock& self, const Tensors& outputs) {
            return self.open().finish(outputs);
          },
          without_gil);
  m.def("capturing", [] { return trace::Capture::current() != nullptr; });
  m.def("set_recomputing", [](bool recomputed) {
    trace::Capture* capture = trace::Capture::current();
    if (capture != nullptr) capture->recomputed = recomputed && capture->backward;
  });

  py::class_<Replays>(m, "Replays")
      .def(py::init<c10::DeviceIndex, bool, bool>())
      .def("inputs", &Replays::inputs)
      .def("add",
           [](Replays& self, const py::sequence& arguments,
              std::shared_ptr<CapturedGraph> captured_graph, const py::sequence& results) {
             self.add(arguments, std::move(captured_graph), results);
           })
      .def("run", &Replays::run);

  py::class_<ModuleCall>(m, "Module")
      .def(py::init([](std::string name, std::string entry, std::string functions,
                       std::string with_mosaic, std::string mosaic_error,
                       const Signatures& operands, const Signatures& results) {
        ops::Operation operation = ops::call(
            {std::move(name), std::move(entry), std::move(functions), std::move(with_mosaic),
             std::move(mosaic_error), hlo_types(operands), hlo_types(results)});
        operation.complete(runtime::Runtime::get().target());
        return ModuleCall{std::make_shared<ops::Operation>(std::move(operation))};
      }))
      .def(
          "__call__",
          [](const ModuleCall& self, c10::DeviceIndex device, const Tensors& inputs) {
            return device::record_plainly(self.operation, device, inputs);
          },
          without_gil);
}

}  // namespace torch_tpu
