// The DAG of pending work. The global lock guards all of it.
#pragma once

#include <memory>
#include <span>
#include <utility>

#include "base/small_vector.h"
#include "bounds/padding.h"
#include "ops/operation.h"
#include "pjrt/buffer.h"
#include "runtime/lock.h"
#include "runtime/threads.h"

namespace torch_tpu::trace {

using namespace runtime;  // NOLINT(*-using-namespace)

struct Node;
struct Recipe;
class Storage;
class Trace;

/// Most nodes and arrays die at the next launch. On the common heap they would leave holes between
/// the tensors that outlive it, which slows every later allocation.
struct Pooled {
  static void* operator new(size_t bytes);
  static void operator delete(void* memory, size_t bytes);
};

/// An immutable value: pending while it has a producer, and then a buffer or an error.
struct Array : Pooled {
  std::shared_ptr<const hlo::Type> type;
  Node* producer = nullptr;
  pjrt::Buffer buffer;
  std::shared_ptr<const bounds::Padding> padding;  // null if the buffer is of `type`
  struct Repadded {
    std::shared_ptr<const bounds::Padding> padding;
    pjrt::Buffer buffer;  // dropped when memory runs out, unless a launch shares it
  };
  std::shared_ptr<Repadded> repadded;  // the same value, as the last program needed it
  std::shared_ptr<const std::vector<std::byte>> host_copy;  // as in execution/host_copies.h
  std::shared_ptr<const Error> error;
  struct Count {
    Digest view;
    int64_t nonzero;
  };
  std::unique_ptr<Count> count;    // as in execution/mask_counts.h
  std::shared_ptr<Recipe> recipe;  // of a small phantom, as in execution/recipe.h

  uint32_t references = 0;  // from storages, nodes and ArrayRefs
  uint32_t holders = 0;     // those from storages
  uint64_t storage = 0;     // the last that held it; pairs a donated input with its successor

  Provenance provenance;

  uint64_t version = 0;           // a number of its own, given when it is first written over
  uint64_t replaces = 0;          // the version that it was first written over while pending
  Storage* written_to = nullptr;  // where, for as long as that storage holds it

  bool superseded = false;     // its storage went on to another value
  bool fresh = false;          // made from no tensor, as zeros are
  bool initial_state = false;  // fresh, and then updated in place
  bool doubtful = false;       // it needs a check that no training step has answered for
  bool uploaded = false;
  bool used = false;

  // Scratch for the walk numbered `walk`.
  uint64_t walk = 0;
  uint32_t slot = 0;
  uint32_t uses = 0;

  bool pending() const { return producer != nullptr; }
  /// Ends its time as a pending value, which may release its producer.
  void resolve(pjrt::Buffer value, std::shared_ptr<const Error> failure = {});
  /// Leaves it without a value, once a launch has taken its memory.
  pjrt::Buffer give_up_buffer();
};

/// A number for Array::walk that no array has.
uint64_t new_walk();

class ArrayRef {
 public:
  ArrayRef() = default;
  explicit ArrayRef(Array* array) : array_(array) {
    if (array_ != nullptr) ++array_->references;
  }
  ArrayRef(const ArrayRef& other) : ArrayRef(other.array_) {}
  ArrayRef(ArrayRef&& other) noexcept : array_(std::exchange(other.array_, nullptr)) {}
  ArrayRef& operator=(ArrayRef other) noexcept {
    std::swap(array_, other.array_);
    return *this;
  }
  ~ArrayRef();

  static ArrayRef of(hlo::Type type, pjrt::Buffer buffer, std::shared_ptr<const Error> error = {});
  /// Takes over a reference that `release`, or a count made by hand, has left without an owner.
  static ArrayRef adopt(Array* array) {
    ArrayRef reference;
    reference.array_ = array;
    return reference;
  }
  Array* release() { return std::exchange(array_, nullptr); }

  explicit operator bool() const { return array_ != nullptr; }
  Array* get() const { return array_; }
  Array* operator->() const { return array_; }

 private:
  Array* array_ = nullptr;
};

/// Several references, without an allocation.
class ArrayRefs : public SmallVector<Array*, 6> {
 public:
  ArrayRefs() = default;
  ArrayRefs(ArrayRefs&&) = delete;
  ~ArrayRefs() {
    for (Array* array : *this) ArrayRef::adopt(array);
  }

  void push_back(ArrayRef array) { SmallVector::push_back(array.release()); }
};

/// A number that enters the program as an argument.
struct Scalar {
  ops::Number value;
  /// Equal scalars with the same non-zero `shared` are one argument, as in a _foreach_ call.
  uint64_t shared = 0;
  /// In a capture, one more than its place among the numbers that each call supplies.
  uint32_t source = 0;
};

/// What autograd was doing when an op was called.
struct Origin {
  int64_t backward_task = -1;
  bool taped = false;       // a gradient may be asked of it
  bool recomputed = false;  // in a backward pass, with gradients enabled
  bool alone = false;       // a collective that will be a program of its own
  uint32_t site = 0;        // in the user's code, if a tool has asked

  bool in_backward() const { return backward_task >= 0; }
};

struct Node : Pooled {
  std::shared_ptr<const ops::Operation> operation;
  SmallVector<Array*, 3> operands;  // each holds a reference
  SmallVector<Array*, 1> results;   // null once dropped or computed
  SmallVector<Scalar, 1> scalars;

  Trace* trace = nullptr;
  size_t position = 0;
  uint32_t site = 0;
  uint32_t references = 0;  // its pending results, and one while `pinned`
  /// It has a check or a collective, which runs even if its results are dropped.
  bool pinned = false;
  bool taped = false;
  bool backward = false;
  bool recomputed = false;
  bool alone = false;

  /// Makes a node whose results nobody refers to yet. The caller must take a reference to each.
  static Node& make(std::shared_ptr<const ops::Operation> operation,
                    std::span<Array* const> operands, std::span<const Scalar> scalars);

  bool trains() const { return taped || backward; }
  void unpin();
};

}  // namespace torch_tpu::trace
