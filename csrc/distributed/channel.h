// How the hosts of a group talk: over Gloo, which aborts the process on a message of the wrong
// size.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/error.h"
#include "base/interruption.h"
#include "ops/peers.h"

namespace torch_tpu::distributed {

class Channel {
 public:
  Channel(c10::intrusive_ptr<c10d::Backend> gloo, std::string name,
          std::chrono::milliseconds timeout)
      : gloo_(std::move(gloo)), name_(std::move(name)), timeout_(timeout) {}

  /// Gloo's tags are the user's up to the first of these, and then those of messages.
  static constexpr int kFirstOwnTag = 1 << 30, kMeetingTag = kFirstOwnTag + (1 << 29);
  static int launch_id(uint64_t bits) { return static_cast<int>(bits & 0x3fffffff) + 1; }

  const std::string& name() const { return name_; }
  c10d::Backend& gloo() const { return *gloo_; }
  std::chrono::milliseconds timeout() const { return timeout_; }

  /// As for ops::Peers. It takes a number of rounds that is logarithmic in the ranks.
  ops::Proposal meet(const ops::Proposal& own, int64_t abandoned, const std::string& description);
  /// Waits for all ranks, and throws unless all give the same description.
  void meet(const std::string& description) {
    meet(ops::Proposal::of(Digest().add(description)), 0, description);
  }

  /// Each rank's numbers, in rows. All must have met, and give as many.
  at::Tensor gather(const std::vector<int64_t>& numbers) const;

  /// Waits for `work`, and says what it was for if it fails. The group is then of no more use.
  void wait(const std::function<c10::intrusive_ptr<c10d::Work>()>& work,
            const std::string& purpose);

 private:
  /// Calls `work`, as `wait` does.
  void attempt(const std::function<void(const Patience&)>& work, const std::string& purpose);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::string name_, failure_;
  std::chrono::milliseconds timeout_;
  uint32_t rendezvous_count_ = 0;
};

/// Runs `body`, and throws its errors as the core's, which knows none of PyTorch's.
decltype(auto) for_the_core(const auto& body) {
  try {
    return body();
  } catch (const c10::Error& error) {
    throw Error(Error::Kind::Distributed, error.what_without_backtrace());
  }
}

/// A contiguous copy on the host, as bytes.
at::Tensor host_bytes(const at::Tensor& x);

}  // namespace torch_tpu::distributed
