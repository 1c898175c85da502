#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "base/interruption.h"
#include "device/autograd.h"
#include "distributed/backend.h"
#include "execution/buckets.h"
#include "execution/dry_run.h"
#include "execution/synchronization.h"
#include "python/bindings.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_tpu {

void bind_groups(py::module_& m) {
  using namespace distributed;  // NOLINT(*-using-namespace)
  py::class_<Patience>(m, "Patience")
      .def(py::init<std::string, std::chrono::milliseconds>())
      .def("notice_time", &Patience::notice_time)
      .def("notice", &Patience::notice)
      .def("timeout_message", &Patience::timeout_message);
  m.attr("SPMD_KEY") = device::kSpmdKey;
  m.attr("LIKELY_ALIKE_KEY") = device::kLikelyAlikeKey;
  m.def("set_spmd_object", [](py::handle object) { device::set_spmd_object(object.ptr()); });
  m.def("device_id", [](int index) {
    runtime::Runtime& runtime = runtime::Runtime::get();
    return runtime.client().device_id(runtime.device(index).handle);
  });
  m.def("device_coords", [](int index) {
    runtime::Runtime& runtime = runtime::Runtime::get();
    return runtime.client().device_coords(runtime.device(index).handle);
  });
  m.def("launch_pending", &execution::launch_pending, py::call_guard<py::gil_scoped_release>());
  m.def("make_backend", [](c10::intrusive_ptr<c10d::Backend> gloo, std::string name,
                           std::optional<hlo::Dims> devices, std::chrono::milliseconds timeout) {
    execution::has_process_group() = true;
    const int rank = gloo->getRank();
    const int size = gloo->getSize();
    const auto channel = std::make_shared<Channel>(std::move(gloo), std::move(name), timeout);
    auto transport = devices ? on_the_device(channel, *devices) : through_the_host(channel);
    return make_backend(rank, size, Group(size, channel, std::move(transport)));
  });
  m.def("make_stand_in", [](int rank, const hlo::Dims& devices) {
    if (const runtime::Lock lock = runtime::global_lock(); execution::is_planning())
      execution::has_process_group() = true;
    const auto size = static_cast<int>(devices.size());
    return make_backend(rank, size, Group(size, nullptr, standing_in(rank, devices)));
  });
}

}  // namespace torch_tpu
