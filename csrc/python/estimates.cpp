#include <pybind11/stl.h>

#include <tuple>

#include "base/interruption.h"
#include "execution/dry_run.h"
#include "execution/synchronization.h"
#include "python/bindings.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

// Each launch as the fields of a Launch in _estimate/recording.py.
auto end_dry_step() {
  for (int device = 0; device < runtime::Runtime::get().device_count(); ++device)
    execution::end_step(device);
  using Ids = std::vector<uint64_t>;
  std::vector<std::tuple<std::string, size_t, hlo::Dims, int64_t, Ids, Ids>> launches;
  for (auto& [source, other_bytes, reads, writes] : execution::take_dry_launches()) {
    launches.emplace_back(std::move(source.text), source.arguments, source.replicas, other_bytes,
                          reads, writes);
  }
  return launches;
}

py::tuple compile_for(const std::string& libtpu, const std::string& topology,
                      const std::string& text, size_t arguments, const hlo::Dims& replicas) {
  pjrt::Executable executable;
  {
    const py::gil_scoped_release without_gil;
    auto job = in_background([=] {
      return pjrt::Topology(pjrt::Plugin::load(libtpu), topology)
          .compile(text,
                   runtime::tpu_compile_options({.arguments = arguments, .replicas = replicas}));
    });
    wait_interruptibly(job);
    executable = job.get();
  }
  return py::make_tuple(py::bytes(executable.optimized_program()), executable.memory_use().total(),
                        executable.cost_analysis());
}

auto take_planned_programs() {
  std::vector<std::tuple<std::string, size_t, hlo::Dims>> programs;
  for (runtime::Source& source : execution::take_planned_programs())
    programs.emplace_back(std::move(source.text), source.arguments, source.replicas);
  return programs;
}

bool precompile(const std::string& libtpu, const std::string& topology, const std::string& folder,
                const std::string& text, size_t arguments, const hlo::Dims& replicas) {
  auto job = in_background(
      [=] { return runtime::precompile(libtpu, topology, folder, {text, arguments, replicas}); });
  wait_interruptibly(job);
  return job.get();
}

}  // namespace

void bind_estimates(py::module_& m) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  m.def(
      "begin_dry_run",
      [](const std::string& topology) { execution::begin_dry_run(ops::tpu_target(topology)); },
      without_gil);
  m.def("end_dry_run", &execution::end_dry_run, without_gil);
  m.def("end_dry_step", &end_dry_step, without_gil);
  m.def("compile_for", &compile_for);
  m.def(
      "begin_planning",
      [](const std::string& topology) { execution::begin_planning(ops::tpu_target(topology)); },
      without_gil);
  m.def("take_planned_programs", &take_planned_programs, without_gil);
  m.def("precompile", &precompile, without_gil);
}

}  // namespace torch_tpu
