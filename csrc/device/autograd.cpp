#include "device/autograd.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <mutex>

#include "base/memo.h"

namespace torch_tpu::device {
namespace {

using hlo::Precision;

std::array<const void*, 3> precision_objects{};

const void* spmd_object = nullptr;
thread_local bool spmd_suspended = false;

const void* object_in_context(const std::string& key) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  if (!Objects::contains(key)) return nullptr;
  const auto& object = Objects::get(key);
  return object->ptr(&object->pyinterpreter());
}

std::optional<Precision> precision_in_context() {
  static const std::string key = kPrecisionKey;
  const void* object = object_in_context(key);
  if (object == nullptr) return std::nullopt;
  const auto* found = std::ranges::find(precision_objects, object);
  if (found == precision_objects.end()) return std::nullopt;
  return static_cast<Precision>(found - precision_objects.begin());
}

}  // namespace

graph::Origin current_origin() {
  const int64_t task = torch::autograd::get_current_graph_task_id();
  return {.backward_task = task, .recomputed = task >= 0 && c10::GradMode::is_enabled()};
}

void set_precision_objects(const std::array<const void*, 3>& objects) {
  precision_objects = objects;
}

std::optional<Precision> scoped_precision() {
  // An autograd node is known by the thread that made it and its number there. The node of the
  // op being called is the last one made.
  static std::mutex mutex;
  static auto& of_node = *new Memo<Precision>(1 << 17);
  const std::optional<Precision> in_context = precision_in_context();
  const auto node = torch::autograd::get_current_node();
  const bool taping = c10::GradMode::is_enabled();
  if (!node && !(in_context && taping)) return in_context;

  pjrt::Plugin::refuse_forked_child();  // where the lock may belong to a thread that is gone
  const std::scoped_lock lock(mutex);
  if (in_context && taping) {
    of_node.insert(
        Digest().add(at::RecordFunction::currentThreadId()).add(at::sequence_number::peek() - 1),
        *in_context);
    return in_context;
  }
  const Precision* forward = of_node.find(Digest().add(node->thread_id()).add(node->sequence_nr()));
  return forward == nullptr ? in_context : *forward;
}

void set_spmd_object(const void* object) { spmd_object = object; }
void suspend_spmd_region(bool suspended) { spmd_suspended = suspended; }
bool in_spmd_region() { return !spmd_suspended && object_in_context(kSpmdKey) == spmd_object; }

Precision global_precision() {
  // These follow set_float32_matmul_precision too, whose own getter raises once they have been set.
  const auto setting = [](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  };
  const at::Float32Precision host = setting(at::Float32Backend::MKLDNN);
  if (host == at::Float32Precision::BF16) return Precision::Default;
  const bool tf32 = host == at::Float32Precision::TF32 ||
                    setting(at::Float32Backend::CUDA) == at::Float32Precision::TF32;
  return tf32 ? Precision::High : Precision::Highest;
}

}  // namespace torch_tpu::device
