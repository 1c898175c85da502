#include "runtime/runtime.h"

#include <unistd.h>

#include <array>
#include <mutex>

namespace torch_tpu::runtime {
namespace {

std::atomic<Runtime*> instance = nullptr;

std::function<void()>& starter() {
  static auto& function = *new std::function<void()>;
  return function;
}

PJRT_Buffer_Type buffer_type(hlo::DType dtype) {
  static constexpr std::array kTypes{
      PJRT_Buffer_Type_PRED,       PJRT_Buffer_Type_S8,       PJRT_Buffer_Type_S16,
      PJRT_Buffer_Type_S32,        PJRT_Buffer_Type_S64,      PJRT_Buffer_Type_U8,
      PJRT_Buffer_Type_U16,        PJRT_Buffer_Type_U32,      PJRT_Buffer_Type_U64,
      PJRT_Buffer_Type_F16,        PJRT_Buffer_Type_BF16,     PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64,        PJRT_Buffer_Type_C64,      PJRT_Buffer_Type_C128,
      PJRT_Buffer_Type_F8E4M3FN,   PJRT_Buffer_Type_F8E5M2,   PJRT_Buffer_Type_F8E4M3FNUZ,
      PJRT_Buffer_Type_F8E5M2FNUZ, PJRT_Buffer_Type_F8E8M0FNU};
  return kTypes[static_cast<size_t>(dtype)];
}

}  // namespace

Stats& stats() {
  static Stats counters;
  return counters;
}

bool& shapes_are_fixed() {
  thread_local bool fixed = false;
  return fixed;
}

std::atomic<EagerMode>& eager_mode() {
  static std::atomic mode = EagerMode::DeferAndFuse;
  return mode;
}

Runtime::Runtime(const Settings& settings)
    : client_(pjrt::Plugin::load(settings.plugin), settings.client_options),
      compiler_(client_, settings),
      kernels_(client_, compiler_) {
  // A plugin that reports no limit keeps its buffers in the host's memory.
  const int64_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::vector<PJRT_Device*> handles(client_.devices().begin(), client_.devices().end());
  if (settings.local_ranks > 0) {
    handles = std::vector(settings.local_ranks, handles[settings.local_rank % handles.size()]);
  }
  for (PJRT_Device* handle : handles) {
    Device& device = devices_.emplace_back();
    device.handle = handle;
    device.memory_bytes = client_.memory(handle).limit.value_or(host_bytes);
  }
}

void Runtime::start(const Settings& settings) {
  static std::mutex mutex;
  static auto& attempt = *new std::future<Runtime*>;
  const std::scoped_lock lock(mutex);
  if (started()) return;
  // Never destroyed: tensors may outlive every static destructor.
  if (!attempt.valid()) attempt = in_background([settings] { return new Runtime(settings); });
  const Patience patience{settings.awaited, settings.timeout,
                          "Every process of a slice must use the tpu device before any can. "
                          "TORCH_TPU_TIMEOUT sets the seconds to wait."};
  patience.wait(attempt);
  instance = attempt.get();
}

bool Runtime::started() { return instance.load(std::memory_order_acquire) != nullptr; }

void Runtime::set_starter(std::function<void()> function) { starter() = std::move(function); }

Runtime& Runtime::get() {
  pjrt::Plugin::refuse_forked_child();
  if (!started()) starter()();
  return *instance.load(std::memory_order_acquire);
}

Device& Runtime::device(int index) {
  require(index >= 0 && index < device_count(), "Invalid device tpu:", index, ": this process has ",
          device_count(), " tpu device(s), numbered from 0");
  return devices_[index];
}

pjrt::Buffer Runtime::upload(int index, const hlo::Type& type, const pjrt::HostData& source) {
  return client_.upload(device(index).handle, source, buffer_type(type.dtype), type.dims);
}

}  // namespace torch_tpu::runtime
