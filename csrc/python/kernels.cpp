#include <pybind11/stl.h>

#include "python/bindings.h"
#include "runtime/kernel_library.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

// A RuntimeError becomes an Error. Any other exception, such as Ctrl-C, goes on to the user.
template <typename Result>
auto maker_function(py::handle load, const char* name) {
  return [load, name](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return load().attr(name)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      fail(py::str(error.value()).cast<std::string>());
    }
  };
}

}  // namespace

void bind_kernels(py::module_& m) {
  using runtime::KernelMode;
  py::enum_<KernelMode>(m, "KernelMode")
      .value("auto", KernelMode::Auto)
      .value("off", KernelMode::Off)
      .value("interpret", KernelMode::Interpret);
  m.def("set_kernel_mode", [](KernelMode mode) { runtime::kernel_mode() = mode; });
  m.def("set_kernel_maker", [](py::object load) {
    const py::handle kept = load.release();
    runtime::kernel_maker() = {maker_function<std::string>(kept, "identity"),
                               maker_function<std::vector<std::string>>(kept, "with_blocks"),
                               maker_function<std::string>(kept, "functions"),
                               maker_function<std::optional<int>>(kept, "warn")};
  });
}

}  // namespace torch_tpu
