#include "python/estimates.h"

#include <pybind11/stl.h>

#include <tuple>

#include "base/interruption.h"
#include "graph/recorder.h"
#include "graph/runtime.h"
#include "graph/simulation.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

using graph::Simulation;

// Each launch as (text, argument count, replicas, other resident bytes), and the types of the
// placeholders.
auto end_simulated_step() {
  for (int device = 0; device < graph::Runtime::get().device_count(); ++device)
    graph::end_step(device);
  const graph::Lock lock = graph::lock_graph();
  const Simulation::Log log = Simulation::current()->take_log();
  std::vector<std::tuple<std::string, size_t, hlo::Dims, int64_t>> launches;
  for (const auto& [program, other_bytes] : log.launches) {
    const graph::Source& source = program->code->source;
    launches.emplace_back(source.text, source.arguments, source.replicas, other_bytes);
  }
  std::vector<std::string> placeholders;
  for (const hlo::Type& type : log.placeholders) placeholders.push_back(str(type.dtype, type.dims));
  return std::pair(launches, placeholders);
}

py::tuple compile_for(const std::string& libtpu, const std::string& topology,
                      const std::string& text, size_t arguments, const hlo::Dims& replicas) {
  pjrt::Executable executable;
  {
    const py::gil_scoped_release without_gil;
    auto job = in_background([=] {
      return pjrt::Topology(pjrt::Plugin::load(libtpu), topology)
          .compile(text,
                   graph::tpu_compile_options({.arguments = arguments, .replicas = replicas}));
    });
    wait_interruptibly(job);
    executable = job.get();
  }
  return py::make_tuple(py::bytes(executable.optimized_program()), executable.memory_use().total(),
                        executable.cost_analysis());
}

}  // namespace

void bind_estimates(py::module_& m) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  m.def(
      "begin_simulation",
      [](const std::string& topology) {
        const graph::Lock lock = graph::lock_graph();
        Simulation::begin(ops::tpu_target(topology));
      },
      without_gil);
  m.def(
      "end_simulation",
      [] {
        const graph::Lock lock = graph::lock_graph();
        Simulation::end();
      },
      without_gil);
  m.def("end_simulated_step", &end_simulated_step, without_gil);
  m.def("compile_for", &compile_for);
}

}  // namespace torch_tpu
