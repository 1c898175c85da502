#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device/bridge.h"
#include "execution/bookkeeping.h"
#include "graph/lowering.h"
#include "graph/pipeline.h"
#include "python/bindings.h"
#include "runtime/runtime.h"
#include "trace/segment.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

// What the tensor still needs, or nothing if it is computed.
std::optional<graph::Graph> pending_graph(const at::Tensor& tensor) {
  const trace::Storage& storage = device::storage_of(tensor.storage());
  const runtime::Lock lock = runtime::global_lock();
  if (!storage.pending()) return std::nullopt;
  const trace::ArrayRef value(storage.value());
  const trace::Segment segment(trace::ancestors({&value, 1}));
  return to_graph(segment, {value->slot});
}

std::string pending_program(const at::Tensor& tensor) {
  const std::optional<graph::Graph> pending = pending_graph(tensor);
  if (!pending) return {};
  graph::Lowered lowered(graph::run_passes(*pending, ""), runtime::Runtime::get().target());
  return lowered.translation.builder().text(lowered.results);
}

// Whether it is computed afterwards.
bool evaluate_on_host(const at::Tensor& tensor) {
  const trace::Storage& storage = device::storage_of(tensor.storage());
  runtime::Lock lock = runtime::global_lock();
  return !storage.pending() ||
         execution::evaluate_bookkeeping(lock, trace::ArrayRef(storage.value()));
}

}  // namespace

void bind_graphs(py::module_& m) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<graph::Graph>(m, "Graph").def("__str__", &graph::Graph::text);
  py::class_<graph::Pass>(m, "Pass").def(
      "__call__",
      [](const graph::Pass& self, const graph::Graph& before) { return self.run(before); });
  m.def("passes", [] {
    py::dict by_name;
    for (const auto& [order, pass] : graph::passes()) by_name[py::str(pass.name)] = pass;
    return by_name;
  });
  m.def("split_around", &graph::split_around);
  m.def("first_position", [](const graph::Graph& of) { return of.nodes.front().position; });
  m.def("pending_graph", &pending_graph, without_gil);
  m.def("evaluate_on_host", &evaluate_on_host, without_gil);
  m.def("pending_program", &pending_program, without_gil);
}

}  // namespace torch_tpu
