#include "device/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <new>
#include <set>

#include "device/bridge.h"
#include "device/context.h"
#include "device/dispatch/signature.h"
#include "device/generator.h"
#include "execution/recorder.h"
#include "runtime/events.h"
#include "trace/capture.h"

namespace torch_tpu::device {
namespace {

struct Tally {
  std::atomic<bool> forbidden;
  std::mutex mutex;
  std::map<std::string, int64_t> counts;
  std::set<std::string> warned;
};

Tally& tally() {
  static auto& instance = *new Tally();  // other threads may still be running at exit
  return instance;
}

// Returns whether this is the op's first time.
bool count(const std::string& name) {
  const std::scoped_lock lock(tally().mutex);
  ++tally().counts[name];
  return tally().warned.insert(name).second;
}

bool is_generator(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// The CPU's kernel draws from a generator seeded by the device's, so that seeds and saved states of
// the device govern it.
void lend_generator(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  c10::DeviceIndex device = current_device();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = arguments[i];
    if (value.isTensor() && value.toTensor().defined() && on_device(value.toTensor())) {
      device = value.toTensor().device().index();
    } else if (is_generator(schema.arguments()[i])) {
      value = at::detail::createCPUGenerator(next_key(value.toOptional<at::Generator>(), device));
    }
  }
}

// Large ones are pages that the system has yet to provide, and a kernel that refuses its arguments
// touches none of them.
at::Tensor untouched_zeros(const at::Tensor& like) {
  // NOLINTNEXTLINE(*-no-malloc): nothing else gives zeros without writing them
  void* zeros = std::calloc(std::max<size_t>(like.numel(), 1), like.itemsize());
  if (zeros == nullptr) throw std::bad_alloc();
  return at::from_blob(zeros, like.sizes(), &std::free, at::TensorOptions(like.dtype()));
}

c10::IValue stand_in(const c10::IValue& value) {
  if (value.isList()) {
    c10::impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) items.set(i, stand_in(items.get(i)));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !on_device(value.toTensor()))
    return value;
  execution::check_fits(view_of(value.toTensor()));
  return untouched_zeros(value.toTensor());
}

bool cpu_has_kernel(const c10::OperatorHandle& op) {
  return op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.schema().name().ends_with("_overrideable");
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack) {
  if (!skip_while_inferring(op, *stack)) run_declined(op, stack, "");
}

void run_declined(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack,
                  const std::string& reason) {
  const std::string lack = reason.empty()
                               ? " has no lowering"
                               : str(" has no lowering for these arguments (", reason, ')');
  const std::string& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(cpu_has_kernel(op), op.operator_name(),
                              " is implemented neither for the tpu device nor for the CPU");
  TORCH_CHECK_NOT_IMPLEMENTED(trace::Capture::current() == nullptr, op.operator_name(), lack);
  TORCH_CHECK_NOT_IMPLEMENTED(!tally().forbidden, op.operator_name(), lack,
                              ", and TORCH_TPU_FALLBACK=error forbids running it on the CPU");
  if (count(name)) {
    TORCH_WARN("torch_tpu: ", name, lack,
               " and runs on the CPU, which waits for the device and splits the "
               "program. torch.tpu.stats() counts such calls.");
  }
  const runtime::EventScope events("fallback", name);
  lend_generator(op.schema(), std::span(*stack).last(op.schema().arguments().size()));
  if (!run_aliased_on_cpu(op, *stack)) at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

bool cpu_accepts(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (!cpu_has_kernel(op)) return false;
  torch::jit::Stack stack;
  try {
    for (size_t i = 0; i < arguments.size(); ++i) {
      // A generator of its own leaves the CPU's random state alone.
      stack.push_back(is_generator(op.schema().arguments()[i]) ? at::detail::createCPUGenerator()
                                                               : stand_in(arguments[i]));
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return true;
}

void forbid_fallback(bool forbidden) { tally().forbidden = forbidden; }

std::map<std::string, int64_t> fallback_counts() {
  const std::scoped_lock lock(tally().mutex);
  return tally().counts;
}

void reset_fallback_counts() {
  const std::scoped_lock lock(tally().mutex);
  tally().counts.clear();
}

}  // namespace torch_tpu::device
