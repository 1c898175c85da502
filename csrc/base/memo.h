// A bounded map from digests.
#pragma once

#include <unordered_map>
#include <utility>

#include "base/digest.h"

namespace torch_tpu {

/// Holds at most `capacity` entries, in two generations: when the young one fills, whatever was not
/// used during its time is dropped. A hit in the young generation is a plain lookup.
template <typename T>
class Memo {
 public:
  explicit Memo(size_t capacity) : generation_size_(capacity / 2) {}

  /// The entry, valid until the next call, or null.
  T* find(const Digest& key) {
    if (auto found = young_.find(key); found != young_.end()) return &found->second;
    auto aged = old_.extract(key);
    return aged ? &insert(key, std::move(aged.mapped())) : nullptr;
  }

  T& insert(const Digest& key, T value) {
    if (young_.size() >= generation_size_) old_ = std::exchange(young_, {});
    return young_.insert_or_assign(key, std::move(value)).first->second;
  }

  /// The entry, which is made if there is none.
  T& operator[](const Digest& key) {
    T* found = find(key);
    return found != nullptr ? *found : insert(key, {});
  }

  void erase(const Digest& key) {
    young_.erase(key);
    old_.erase(key);
  }

  void clear() { *this = Memo(2 * generation_size_); }
  size_t size() const { return young_.size() + old_.size(); }

 private:
  size_t generation_size_;
  std::unordered_map<Digest, T, Digest::Hash> young_, old_;
};

}  // namespace torch_tpu
