#include <pybind11/stl.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/csrc/utils/pybind.h>

#include "device/autograd.h"
#include "graph/sites.h"
#include "pjrt/profiler.h"
#include "python/bindings.h"
#include "runtime/events.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

// A tool's failure is printed, and the work goes on. Ctrl-C is raised again, for Python to find.
template <typename Result>
Result call_tool(py::handle function, const auto&... arguments) {
  if (Py_IsInitialized() == 0) return {};
  const py::gil_scoped_acquire gil;
  try {
    return function(arguments...).template cast<Result>();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) {
      PyErr_SetInterrupt();
    } else {
      error.discard_as_unraisable("torch_tpu");
    }
    return {};
  }
}

}  // namespace

void bind_watching(py::module_& m) {
  using runtime::Event;
  py::class_<Event::Op>(m, "Op")
      .def_readonly("site", &Event::Op::site)
      .def_readonly("name", &Event::Op::name)
      .def_readonly("operands", &Event::Op::operands)
      .def_readonly("constants", &Event::Op::constants);
  py::class_<ops::KernelChoice>(m, "KernelChoice")
      .def_readonly("op", &ops::KernelChoice::op)
      .def_readonly("kind", &ops::KernelChoice::kind)
      .def_readonly("obstacle", &ops::KernelChoice::obstacle);
  py::class_<Event>(m, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("name", &Event::name)
      .def_readonly("start", &Event::start)
      .def_readonly("end", &Event::end)
      .def_readonly("shapeless_hash", &Event::shapeless_hash)
      .def_readonly("training", &Event::training)
      .def_readonly("padded", &Event::padded)
      .def_readonly("is_part", &Event::is_part)
      .def_readonly("is_changing", &Event::is_changing)
      .def_readonly("is_too_long", &Event::is_too_long)
      .def_readonly("ops", &Event::ops)
      .def_readonly("kernels", &Event::kernels);

  py::class_<pjrt::Profiler>(m, "PluginProfiler")
      .def_static(
          "start", [] { return pjrt::Profiler::start(runtime::Runtime::get().client().plugin()); },
          py::call_guard<py::gil_scoped_release>())
      .def("stop", [](pjrt::Profiler& profiler) {
        std::string space;
        {
          const py::gil_scoped_release without_gil;
          space = profiler.stop();
        }
        return py::bytes(space);
      });

  m.def("set_watcher", [](py::object deliver, py::object current_site) {
    runtime::watcher().deliver = [tool = deliver.release()](const std::vector<Event>& events) {
      call_tool<std::optional<int>>(tool, events);
    };
    runtime::watcher().current_site = [tool = current_site.release()] {
      return call_tool<uint32_t>(tool);
    };
  });
  m.def("watch", [](uint64_t epoch, bool sites, bool sites_in_programs) {
    runtime::watcher().epoch = epoch;
    runtime::watcher().wants_sites = sites;
    graph::sites.in_programs = sites_in_programs;
  });
  m.def("add_site", [](std::string label) { return graph::sites.add(std::move(label)); });
  m.def("current_site", [] { return device::current_origin().site; });
  m.def("take_finished_runs", &runtime::take_finished_runs);
  m.def("report_to_profiler", [](const std::string& name, int64_t start, int64_t end) {
    torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
        start / 1000, end / 1000, -1, at::RecordScope::USER_SCOPE, name, "tpu");
  });
}

}  // namespace torch_tpu
