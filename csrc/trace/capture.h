// Records ops on placeholders, and makes one operation of them all.
#pragma once

#include "trace/recording.h"
#include "trace/trace.h"

namespace torch_tpu::trace {

struct CapturedOperation {
  /// Its operands are the inputs, and then `constants`.
  std::shared_ptr<const ops::Operation> operation;
  /// Those with a `source` are supplied by each call: first its numbers, and then two words for
  /// each of its `draws`.
  std::vector<Scalar> scalars;
  uint32_t draws = 0;
  std::vector<std::unique_ptr<Storage>> constants;
};

/// While it lives, it takes all that its thread records. Each function takes the global lock.
class Capture {
 public:
  Capture(int device, std::string name);
  Capture(Capture&&) = delete;
  ~Capture();

  /// This thread's innermost, or null. It takes no lock.
  static Capture* current();
  /// Throws if there is one, which then says that it `needed_values`.
  static void forbid(std::string_view what);

  /// Has a new storage stand for the next operand.
  void add_input(Storage& storage, const hlo::Type& type);
  /// The same for the next number that a call supplies. Numbers come before any draw.
  void add_number(Storage& storage, hlo::DType dtype);
  /// The two words of the next random key.
  std::array<Scalar, 2> draw();
  /// Whether the storage of an input has been written.
  bool wrote(const Storage& storage, size_t input) const;

  CapturedOperation finish(std::span<const View> results);

  /// For the recorder, which holds the lock.
  Trace& trace() const { return *trace_; }
  Origin origin(uint32_t site = 0) const {
    return {.backward_task = backward ? 0 : -1, .recomputed = recomputed, .site = site};
  }

  /// Of the ops that come next.
  bool backward = false, recomputed = false;
  bool needed_values = false;

 private:
  Capture* outer_;
  std::string name_;
  std::shared_ptr<Trace> trace_;
  std::vector<ArrayRef> inputs_;
  uint32_t numbers_ = 0, draws_ = 0;
};

}  // namespace torch_tpu::trace
