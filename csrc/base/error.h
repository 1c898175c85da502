// The one exception of the layers that do not see PyTorch's headers.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/text.h"

namespace torch_tpu {

class Error : public std::runtime_error {
 public:
  /// The Python exception that it becomes.
  enum class Kind : uint8_t {
    Runtime,
    Index,
    Bounds,  // an index that a program found out of range: both an IndexError and a RuntimeError
    Value,
    Type,
    NotImplemented,
    LinAlg,
    OutOfMemory,
    Distributed,
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

template <Error::Kind kind = Error::Kind::Runtime, typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(kind, str(parts...));
}

template <Error::Kind kind = Error::Kind::Runtime, typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    fail<kind>(parts...);
  }
}

}  // namespace torch_tpu
