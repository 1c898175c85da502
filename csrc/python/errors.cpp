#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/interruption.h"
#include "device/bridge.h"
#include "python/bindings.h"
#include "trace/trace.h"

namespace py = pybind11;

namespace torch_tpu {
namespace {

PyObject* bounds_type = nullptr;
py::handle undo_listener;
bool fails_at_exit = false;

struct BoundsError : torch::PyTorchError {
  using PyTorchError::PyTorchError;
  PyObject* python_type() override { return bounds_type; }
};

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    try {
      device::raise(error);
    } catch (...) {
      torch::translate_exception_to_python(std::current_exception());
    }
  }
}

void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void tell_optimizers() {
  const py::gil_scoped_acquire gil;
  try {
    undo_listener();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("taking back an optimizer's step");
  }
}

bool failed_to_launch(const at::Tensor& tensor) {
  if (!device::on_device(tensor) || !tensor.has_storage() ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    return false;
  }
  const trace::Storage& storage = device::storage_of(tensor.storage());
  const runtime::Lock lock = runtime::global_lock();
  return storage.pending() &&
         storage.value()->producer->trace->kind() == trace::Trace::Kind::Failed;
}

// Python ignores an exception in an atexit function. This runs when all of Python has ended.
void turn_success_into_failure(int status, void* /*unused*/) {
  if (status != 0) return;
  std::fflush(nullptr);
  _exit(1);
}

// Handlers run in reverse order, and a compile in the background may have added some until now.
void after_python() {
  exit_without_detached_work();
  if (fails_at_exit) on_exit(&turn_success_into_failure, nullptr);
}

}  // namespace

void bind_errors(py::module_& m) {
  bounds_type = PyErr_NewExceptionWithDoc(
      "torch_tpu._C.BoundsError",
      "An index was out of range. The CPU raises IndexError for some ops and RuntimeError for "
      "others, so this is both.",
      py::make_tuple(py::handle(PyExc_IndexError), py::handle(PyExc_RuntimeError)).ptr(), nullptr);
  m.attr("BoundsError") = py::handle(bounds_type);
  device::set_bounds_thrower([](const std::string& message) { throw BoundsError(message); });
  m.def("set_undo_listener", [](py::function listener) {
    undo_listener = listener.release();  // never freed, since it may outlive Python
    device::set_undo_listener(&tell_optimizers);
  });
  m.def("failed_to_launch", &failed_to_launch, py::call_guard<py::gil_scoped_release>());
  m.def("fail_at_exit", [] { fails_at_exit = true; });
  require(Py_AtExit(&after_python) == 0, "Python has no room for another function to call at exit");
  set_interruption_check(&run_signal_handlers);
  py::register_local_exception_translator(&translate);
}

}  // namespace torch_tpu
