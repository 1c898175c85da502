// A vector of plain values that allocates nothing while it is short.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

namespace torch_tpu {

template <typename T, size_t N>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): leaves the inline bytes unwritten
  SmallVector(SmallVector&&) = delete;
  ~SmallVector() = default;

  void push_back(const T& value) {
    if (size_ == capacity_) [[unlikely]] {
      grow();
    }
    std::construct_at(data() + size_++, value);
  }
  void pop_back() { --size_; }

  T* data() { return reinterpret_cast<T*>(heap_ ? heap_.get() : inline_.data()); }
  const T* data() const { return const_cast<SmallVector*>(this)->data(); }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }
  T& back() { return data()[size_ - 1]; }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }

 private:
  struct Slot {
    alignas(T) std::array<std::byte, sizeof(T)> bytes;  // NOLINT(bugprone-sizeof-expression)
  };

  void grow() {
    capacity_ *= 2;
    auto larger = std::make_unique_for_overwrite<Slot[]>(capacity_);  // NOLINT(*-c-arrays)
    std::copy_n(heap_ ? heap_.get() : inline_.data(), size_, larger.get());
    heap_ = std::move(larger);
  }

  std::unique_ptr<Slot[]> heap_;  // NOLINT(*-c-arrays)
  uint32_t size_ = 0;
  uint32_t capacity_ = N;
  std::array<Slot, N> inline_;
};

}  // namespace torch_tpu
