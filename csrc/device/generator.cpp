#include "device/generator.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>
#include <mutex>

#include "device/bridge.h"
#include "trace/capture.h"
#include "trace/snapshot.h"

namespace torch_tpu::device {
namespace {

// SplitMix64's finaliser. Saved states go on to the same draws only while this stays as it is.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kDeviceType, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "Expected a tpu RNG state of ", sizeof state_,
                " bytes, but got ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

  uint64_t next_key() {
    const std::scoped_lock lock(mutex_);
    state_.offset += 4;  // CUDA's offsets are multiples of 4, which some callers rely on
    return mix(mix(state_.seed) + (state_.offset * 0x9e3779b97f4a7c15));
  }

 private:
  Generator* clone_impl() const override {
    auto clone = std::make_unique<Generator>(device().index());
    clone->state_ = state_;
    return clone.release();
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state_;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device);
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static std::mutex mutex;
  static auto& generators =
      *new std::map<c10::DeviceIndex, at::Generator>;  // Python refers to them
  const std::scoped_lock lock(mutex);
  at::Generator& generator = generators[device];
  if (!generator.defined()) {
    generator = new_generator(device);
    generator.seed();
  }
  return generator;
}

uint64_t next_key(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  const at::Generator& chosen =
      generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(chosen.device().type() == kDeviceType,
              "Expected a 'tpu' device type for generator but found '", chosen.device().type(),
              "'");
  if (trace::Snapshot* snapshot = trace::Snapshot::current()) {
    const runtime::Lock lock = runtime::global_lock();
    snapshot->on_restore([kept = chosen, offset = chosen.get_offset()] {
      kept.unsafeGetGeneratorImpl()->set_offset(offset);
    });
  }
  return chosen.get<Generator>()->next_key();
}

std::array<trace::Scalar, 2> draw_key(const std::optional<at::Generator>& generator,
                                      c10::DeviceIndex device) {
  if (generator && generator->defined())
    trace::Capture::forbid("draws from a generator of its own");
  if (trace::Capture* capture = trace::Capture::current()) return capture->draw();
  const uint64_t key = next_key(generator, device);
  const auto word = [](uint64_t bits) {
    return trace::Scalar{ops::Number::of(static_cast<int64_t>(bits))};
  };
  return {word(key & 0xffffffff), word(key >> 32)};
}

}  // namespace torch_tpu::device
