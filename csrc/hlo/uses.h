// The instructions that a function's results need, and which of them use each value.
#pragma once

#include "hlo/builder.h"

namespace torch_tpu::hlo {

class Uses {
 public:
  using Instructions = std::vector<const Instruction*>;

  Uses(Builder& builder, const Values& results) : users_(builder.value_count()) {
    const std::vector<bool> needed = builder.needed(results);
    for (const Instruction* instruction : builder.function(results).body) {
      if (!instruction->among(needed)) continue;
      body_.push_back(instruction);
      for (Value used : instruction->uses()) users_[used.id()].push_back(instruction);
    }
    for (Value result : results) users_[result.id()].push_back(&caller_);
  }
  Uses(Uses&&) = delete;

  const Instructions& body() const { return body_; }
  /// One for each use of a value that was there at the start. An empty one stands for the caller.
  const Instructions& of(Value value) const { return users_[value.id()]; }

 private:
  Instructions body_;
  std::vector<Instructions> users_;
  Instruction caller_;
};

}  // namespace torch_tpu::hlo
