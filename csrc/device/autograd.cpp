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
#include "runtime/events.h"

namespace torch_tpu::device {
namespace {

using hlo::Precision;
using Objects = at::impl::ThreadLocalPythonObjects;

std::array<const void*, 3> precision_objects{};

thread_local uint64_t first_node_of_block = 0;

const void* spmd_object = nullptr;

std::optional<Precision> precision_in_context() {
  static const std::string key = kPrecisionKey;
  const void* object = object_in_context(key);
  if (object == nullptr) return std::nullopt;
  const auto* found = std::ranges::find(precision_objects, object);
  if (found == precision_objects.end()) return std::nullopt;
  return static_cast<Precision>(found - precision_objects.begin());
}

// An autograd node is known by the thread that made it and its number there. The node of the op
// being called is the last one made.
Digest node_being_made() {
  return Digest().add(at::RecordFunction::currentThreadId()).add(at::sequence_number::peek() - 1);
}

Digest key_of_node(const torch::autograd::Node& node) {
  return Digest().add(node.thread_id()).add(node.sequence_nr());
}

// A gradient has the site of its forward op.
uint32_t current_site() {
  static std::mutex mutex;
  static auto& of_node = *new Memo<uint32_t>(1 << 18);
  if (const auto node = torch::autograd::get_current_node(); node && !c10::GradMode::is_enabled()) {
    const std::scoped_lock lock(mutex);
    if (const uint32_t* forward = of_node.find(key_of_node(*node))) return *forward;
  }
  const uint32_t site = runtime::watcher().current_site();
  const std::scoped_lock lock(mutex);
  if (of_node.find(node_being_made()) == nullptr) of_node.insert(node_being_made(), site);
  return site;
}

}  // namespace

trace::Origin current_origin() {
  const int64_t task = torch::autograd::get_current_graph_task_id();
  return {
      .backward_task = task,
      .recomputed = task >= 0 && c10::GradMode::is_enabled(),
      .site = runtime::watcher().wants_sites.load(std::memory_order_relaxed) ? current_site() : 0};
}

PyObject* object_in_context(const std::string& key) {
  if (!Objects::contains(key)) return nullptr;
  const auto& object = Objects::get(key);
  return object ? object->ptr(&object->pyinterpreter()) : nullptr;
}

void set_precision_objects(const std::array<const void*, 3>& objects) {
  precision_objects = objects;
}

void note_precision_change() { first_node_of_block = at::sequence_number::peek(); }

std::optional<Precision> scoped_precision() {
  static std::mutex mutex;
  static auto& of_node = *new Memo<Precision>(1 << 17);
  const std::optional<Precision> in_context = precision_in_context();
  const auto node = torch::autograd::get_current_node();
  const bool taping = c10::GradMode::is_enabled();
  if (!node && !(in_context && taping)) return in_context;

  pjrt::Plugin::refuse_forked_child();  // where the lock may belong to a thread that is gone
  const std::scoped_lock lock(mutex);
  if (in_context && taping) {
    // An op that needs no gradient makes no node, and the last one may be from before the block.
    if (at::sequence_number::peek() > first_node_of_block)
      of_node.insert(node_being_made(), *in_context);
    return in_context;
  }
  const Precision* forward = of_node.find(key_of_node(*node));
  return forward == nullptr ? in_context : *forward;
}

void set_spmd_object(const void* object) { spmd_object = object; }
bool in_spmd_region() { return object_in_context(kSpmdKey) == spmd_object; }
bool ranks_are_likely_alike() { return object_in_context(kLikelyAlikeKey) == spmd_object; }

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
