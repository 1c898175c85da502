#include "trace/node.h"

#include <algorithm>
#include <memory_resource>

#include "runtime/runtime.h"
#include "trace/trace.h"

namespace torch_tpu::trace {
namespace {

std::pmr::memory_resource& pool() {
#ifdef __SANITIZE_ADDRESS__
  return *std::pmr::new_delete_resource();  // a pool would hide a use after free
#else
  static auto& instance = *new std::pmr::unsynchronized_pool_resource;  // tensors outlive statics
  return instance;
#endif
}

// Under the global lock a counter needs no atomic addition.
void add(std::atomic<int64_t>& counter, int64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

std::atomic<int64_t>& bytes_counter(const Array& array) {
  return array.buffer ? stats().buffer_bytes : stats().valueless_bytes;
}

// Returns the producer, whose reference the caller must drop.
Node* detach(Array& array) {
  Node* producer = std::exchange(array.producer, nullptr);
  if (producer != nullptr) *std::ranges::find(producer->results, &array) = nullptr;
  return producer;
}

Node* drop(Array* array) {
  if (--array->references > 0) return nullptr;
  const std::unique_ptr<Array> owned(array);
  if (!array->pending()) add(bytes_counter(*array), -array->type->bytes());
  return detach(*array);
}

// A loop and not recursion, since a chain may be longer than the stack is deep.
void release(Node* first) {
  if (first == nullptr) return;
  SmallVector<Node*, 16> released;
  released.push_back(first);
  while (!released.empty()) {
    Node* node = released.back();
    released.pop_back();
    if (--node->references > 0) continue;
    const std::unique_ptr<Node> owned(node);
    add(stats().pending_nodes, -1);
    node->trace->forget(*node);
    for (Array* operand : node->operands) {
      if (Node* producer = drop(operand)) released.push_back(producer);
    }
  }
}

}  // namespace

void* Pooled::operator new(size_t bytes) { return pool().allocate(bytes); }
void Pooled::operator delete(void* memory, size_t bytes) { pool().deallocate(memory, bytes); }

uint64_t new_walk() {
  static uint64_t walks = 0;
  return ++walks;
}

void Array::resolve(pjrt::Buffer value, std::shared_ptr<const Error> failure) {
  buffer = std::move(value);
  error = std::move(failure);
  add(bytes_counter(*this), type->bytes());
  release(detach(*this));
}

pjrt::Buffer Array::give_up_buffer() {
  add(bytes_counter(*this), -type->bytes());
  pjrt::Buffer spent = std::exchange(buffer, {});
  add(bytes_counter(*this), type->bytes());
  return spent;
}

ArrayRef::~ArrayRef() {
  if (array_ != nullptr) trace::release(drop(array_));
}

ArrayRef ArrayRef::of(hlo::Type type, pjrt::Buffer buffer, std::shared_ptr<const Error> error) {
  ArrayRef array(std::make_unique<Array>().release());
  array->type = std::make_shared<hlo::Type>(std::move(type));
  array->resolve(std::move(buffer), std::move(error));
  return array;
}

Node& Node::make(std::shared_ptr<const ops::Operation> operation, std::span<Array* const> operands,
                 std::span<const Scalar> scalars) {
  Node& node = *std::make_unique<Node>().release();
  add(stats().pending_nodes, 1);
  for (Array* operand : operands) {
    ++operand->references;
    node.operands.push_back(operand);
  }
  for (const Scalar& scalar : scalars) node.scalars.push_back(scalar);
  for (const hlo::Type& type : operation->results) {
    Array* result = std::make_unique<Array>().release();
    result->type = {operation, &type};
    result->producer = &node;
    result->fresh = operands.empty();
    node.results.push_back(result);
  }
  node.pinned = operation->has_checks || operation->peers;
  node.references = node.results.size() + (node.pinned ? 1 : 0);
  node.operation = std::move(operation);
  return node;
}

void Node::unpin() {
  if (std::exchange(pinned, false)) release(this);
}

}  // namespace torch_tpu::trace
