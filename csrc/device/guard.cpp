// What PyTorch calls for the current device, streams and events.

#include <array>
#include <atomic>

#include "device/bridge.h"
#include "device/context.h"
#include "execution/synchronization.h"

namespace torch_tpu::device {
namespace {

thread_local std::array<c10::StreamId, kMostDevices> current_streams{};

c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kDeviceType, index_of(device)}, id);
}

// An event may be recorded again by one thread while another waits for it.
using Event = std::atomic<std::shared_ptr<execution::Marker>>;

std::shared_ptr<execution::Marker> marker(void* event) {
  return static_cast<Event*>(event)->load();
}

// Every value is computed from those that it was recorded after, on whichever stream. So a stream
// is only a name, and no stream needs to wait for another.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return {kDeviceType, current_device()}; }
  void setDevice(c10::Device device) const override { set_current_device(index_of(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) restore_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    translated([&] { execution::synchronize(index_of(c10::Device(kDeviceType, device))); });
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (at::ScalarType type : supported_types()) {
      capability.capability_data.capability_bits |= uint64_t{1} << static_cast<int>(type);
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_streams.at(index_of(device)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made = 0;
    return stream_on(device, ++made);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_streams.at(previous.device_index()) = stream.id();
    return previous;
  }
  bool queryStream(const c10::Stream& stream) const override {
    return translated(
        [&] { return execution::Marker(index_of(stream.device()), false).reached(); });
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    auto point = translated([&] {
      return std::make_shared<execution::Marker>(index_of(stream.device()),
                                                 flag == c10::EventFlag::BACKEND_DEFAULT);
    });
    if (*event == nullptr) *event = std::make_unique<Event>().release();
    static_cast<Event*>(*event)->store(std::move(point));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    const std::unique_ptr<Event> owned(static_cast<Event*>(event));
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    return translated([&] { return marker(event)->reached(); });
  }
  void synchronizeEvent(void* event) const override {
    translated([&] { marker(event)->wait(); });
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return translated([&] { return marker(start)->milliseconds_until(*marker(end)); });
  }
};

}  // namespace

const c10::impl::DeviceGuardImplInterface& guard() {
  static const auto& instance = *new Guard;  // PyTorch keeps it for the life of the process
  return instance;
}

}  // namespace torch_tpu::device
