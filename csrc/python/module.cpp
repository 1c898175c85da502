// torch_tpu._C
#include <ATen/Context.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/ops/empty.h>
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include "base/policy.h"
#include "device/autograd.h"
#include "device/autograd_threads.h"
#include "device/bridge.h"
#include "device/context.h"
#include "device/dispatch/fallback.h"
#include "device/dispatch/registration.h"
#include "device/generator.h"
#include "device/offload.h"
#include "execution/deferral.h"
#include "execution/executor.h"
#include "execution/recorder.h"
#include "execution/synchronization.h"
#include "execution/tiers.h"
#include "execution/transfers.h"
#include "python/bindings.h"
#include "runtime/background.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

using runtime::Runtime;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

py::dict stats() {
  const runtime::Stats& counters = runtime::stats();
  py::dict values;
  values["compiles"] = counters.compiles.load();
  values["compile_seconds"] = static_cast<double>(counters.compile_nanoseconds) / 1e9;
  values["background_compiles"] = counters.background_compiles.load();
  values["background_compile_seconds"] = static_cast<double>(counters.background_nanoseconds) / 1e9;
  values["disk_cache_hits"] = counters.disk_cache_hits.load();
  values["launches"] = counters.launches.load();
  values["programs_in_parts"] = counters.parted_programs.load();
  values["host_syncs"] = counters.host_syncs.load();
  values["host_evaluations"] = counters.host_evaluations.load();
  values["donated_buffers"] = counters.donated_buffers.load();
  values["padded_launches"] = counters.padded_launches.load();
  values["unfused_collectives"] = counters.unfused_collectives.load();
  values["useful_flops"] = counters.useful_flops.load();
  values["padding_flops"] = counters.padding_flops.load();
  values["pending_ops"] = counters.pending_nodes.load();
  values["buffer_bytes"] = counters.buffer_bytes.load();
  values["program_bytes"] = counters.program_bytes.load();
  values["cpu_fallbacks"] = device::fallback_counts();
  return values;
}

void reset_stats() {
  runtime::Stats& counters = runtime::stats();
  counters.earlier_launches += counters.launches;
  for (auto* counter :
       {&counters.compiles, &counters.compile_nanoseconds, &counters.disk_cache_hits,
        &counters.launches, &counters.host_syncs, &counters.host_evaluations,
        &counters.donated_buffers, &counters.padded_launches, &counters.useful_flops,
        &counters.padding_flops, &counters.unfused_collectives, &counters.background_compiles,
        &counters.background_nanoseconds, &counters.parted_programs}) {
    *counter = 0;
  }
  device::reset_fallback_counts();
}

void bind_runtime(py::module_& m) {
  using runtime::Settings;
  py::class_<Settings>(m, "Settings")
      .def(py::init())
      .def_readwrite("plugin", &Settings::plugin)
      .def_readwrite("client_options", &Settings::client_options)
      .def_readwrite("awaited", &Settings::awaited)
      .def_readwrite("timeout", &Settings::timeout)
      .def_readwrite("compile_options", &Settings::compile_options)
      .def_readwrite("tpu_compile_options", &Settings::tpu_compile_options)
      .def_readwrite("rehearsal_topology", &Settings::rehearsal_topology)
      .def_readwrite("rehearsal_plugin", &Settings::rehearsal_plugin)
      .def_readwrite("local_rank", &Settings::local_rank)
      .def_readwrite("local_ranks", &Settings::local_ranks)
      .def_readwrite("cache_dir", &Settings::cache_dir)
      .def_readwrite("cache_bytes", &Settings::cache_bytes)
      .def_readwrite("dump_dir", &Settings::dump_dir)
      .def_readwrite("quick_compiles", &Settings::quick_compiles);

  m.def("set_starter", &Runtime::set_starter);
  m.def(
      "start",
      [](const Settings& settings) {
        Runtime::start(settings);
        device::set_device_count(static_cast<c10::DeviceIndex>(Runtime::get().device_count()));
      },
      WithoutGil());
  m.def("started", &Runtime::started);
  m.def("in_forked_child", &pjrt::Plugin::in_forked_child);
  m.def("platform", [] { return Runtime::get().client().platform_name(); });
  m.def("runs_mosaic", [] { return execution::Executor::current()->target().runs_mosaic; });
  m.def("is_for_the_cpu", [] { return execution::Executor::current()->target().uses_eigen; });
  m.def("platform_version", [] { return Runtime::get().client().platform_version(); });
  m.def("device_kind", [](int index) {
    return Runtime::get().client().device_kind(Runtime::get().device(index).handle);
  });
  m.def("device_memory", [](int index) { return Runtime::get().device(index).memory_bytes; });
  m.def("synchronize", &execution::synchronize, WithoutGil());
  m.def("drain_autograd_threads", &device::drain_autograd_threads, WithoutGil());
  m.def("await_checks", &execution::await_checks, WithoutGil());
  m.def("finish", &execution::finish, WithoutGil());
  m.def(
      "begin_optimizer_step",
      [](int index, runtime::StepTicket ticket) {
        return execution::begin_optimizer_step(index, device::current_origin(), ticket);
      },
      WithoutGil());
  m.def(
      "end_optimizer_step",
      [](int index, size_t begin, runtime::StepTicket ticket, bool makes_state) {
        execution::end_optimizer_step(index, device::current_origin(), begin, ticket, makes_state);
      },
      WithoutGil());
  m.def("after_optimizer_step", &execution::after_optimizer_step, WithoutGil());
  m.def("before_optimizer_on_host", &execution::before_optimizer_on_host, WithoutGil());
  m.def("failure_count", &runtime::failure_count);
  m.def("take_undone_steps", &runtime::take_undone);
  m.def("forget_sizes", &execution::forget_sizes, WithoutGil());
  m.def("forget_programs", &execution::forget_programs, WithoutGil());
  m.def("await_background_compiles", &runtime::await_background_compiles, WithoutGil());
  execution::set_determinism_query([] { return at::globalContext().deterministicAlgorithms(); });
  py::enum_<execution::Choice>(m, "Choice")
      .value("as_needed", execution::Choice::AsNeeded)
      .value("always", execution::Choice::Always)
      .value("never", execution::Choice::Never);
  m.def("set_parting", [](execution::Choice choice) { execution::parting() = choice; });
  m.def("set_host_evaluation",
        [](execution::Choice choice) { execution::host_evaluation() = choice; });
  m.def("exchange_fixed_shapes",
        [](bool fixed) { return std::exchange(runtime::shapes_are_fixed(), fixed); });
  m.def("stats", &stats);
  m.def("reset_stats", &reset_stats);
  m.def("has_launched",
        [] { return runtime::stats().launches + runtime::stats().earlier_launches > 0; });
  m.attr("LAUNCH_BLOCKING") = static_cast<int>(runtime::EagerMode::DeferNeverAndLaunchBlocking);
  m.def("eager_mode", [] { return static_cast<int>(runtime::eager_mode().load()); });
  m.def("set_eager_mode",
        [](int mode) { runtime::eager_mode() = static_cast<runtime::EagerMode>(mode); });
}

// PyTorch's own `_stash_obj_in_tls` takes no reference in 2.11, and frees the object all the same.
// None leaves nothing there: a thread would free it after Python has seen the thread end, which
// aborts the process if Python is exiting by then.
void set_in_context(const std::string& key, py::object value) {
  std::shared_ptr<c10::SafePyObject> owned;
  if (!value.is_none())
    owned = std::make_shared<c10::SafePyObject>(value.release().ptr(), getPyInterpreter());
  at::impl::ThreadLocalPythonObjects::set(key, std::move(owned));
}

// Of a contiguous tensor that has its storage to itself, and has been launched.
at::Tensor read_launched(const at::Tensor& tensor) {
  at::Tensor host = at::empty(tensor.sizes(), tensor.options().device(at::kCPU));
  TORCH_CHECK(tensor.is_privateuseone() && tensor.storage().nbytes() == host.nbytes());
  device::translated([&] {
    execution::download(device::storage_of(tensor.storage()),
                        static_cast<std::byte*>(host.mutable_data_ptr()),
                        execution::LaterWork::GoesOn);
  });
  return host;
}

void bind_policy(py::module_& m) {
  m.attr("DISK_CACHE_BYTES") = policy::kDiskCacheBytes;
  m.attr("FEWEST_KERNEL_TOKENS") = policy::kFewestKernelTokens;
  m.attr("MOST_PAGE_TABLE_ENTRIES") = policy::kMostPageTableEntries;
  m.attr("RECOMPILES_OF_SAME_OPS") = policy::kRecompilesOfSameOps;
  m.attr("RECOMPILES_OF_ANYTHING") = policy::kRecompilesOfAnything;
  m.def("add_chip", [](const py::handle& chip, std::map<std::string, std::string> overlap_options) {
    ops::known_chips().push_back({chip.attr("libtpu_names").cast<std::vector<std::string>>(),
                                  chip.attr("is_short_of_bandwidth").cast<bool>(),
                                  std::move(overlap_options)});
  });
}

void bind_device(py::module_& m) {
  m.def("register_backend", &device::register_backend);
  m.def("unused_lowerings", &device::unused_lowerings);
  m.def("forbid_fallback", &device::forbid_fallback);
  m.def("device_count", &device::device_count);
  m.def("set_device_count", &device::set_device_count);
  m.def("set_default_device", &device::set_default_device);
  m.def("read_launched", &read_launched, WithoutGil());
  m.def("current_device", &device::current_device);
  m.def("set_device", &device::set_current_device);
  m.def("default_generator", [](c10::DeviceIndex index) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(device::default_generator(index)));
  });
  py::class_<device::Offloaded>(m, "Offloaded")
      .def(py::init<at::Tensor, bool>())
      .def("restore", &device::Offloaded::restore)
      .def("read", &device::Offloaded::read);
  m.def("object_in_context", [](const std::string& key) {
    PyObject* object = device::object_in_context(key);
    return py::reinterpret_borrow<py::object>(object == nullptr ? Py_None : object);
  });
  m.def("set_in_context", &set_in_context);
  m.attr("PRECISION_KEY") = device::kPrecisionKey;
  m.def("note_precision_change", &device::note_precision_change);
  m.def("set_precision_objects", [](py::handle low, py::handle high, py::handle highest) {
    device::set_precision_objects({low.ptr(), high.ptr(), highest.ptr()});
  });
}

}  // namespace
}  // namespace torch_tpu

PYBIND11_MODULE(_C, m) {
  torch_tpu::bind_errors(m);
  torch_tpu::bind_runtime(m);
  torch_tpu::bind_policy(m);
  torch_tpu::bind_device(m);
  torch_tpu::bind_estimates(m);
  torch_tpu::bind_captures(m);
  torch_tpu::bind_graphs(m);
  torch_tpu::bind_kernels(m);
  torch_tpu::bind_groups(m);
  torch_tpu::bind_watching(m);
}
