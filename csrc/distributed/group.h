// Collectives on tensors of any dtype and size, from those that a transport has.
#pragma once

#include "base/memo.h"
#include "base/policy.h"
#include "distributed/messages.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {

/// One vector, in which each part is lengthened to `length`.
at::Tensor joined(const std::vector<at::Tensor>& parts, int64_t length);

/// Each function gives new tensors. Those that gather or scatter join or split the first axis.
class Group {
 public:
  /// `channel` is null for a stand-in, whose one transport also takes tensors on the host.
  Group(int size, std::shared_ptr<Channel> channel, std::unique_ptr<Transport> transport);

  /// Launches the collectives that are deferred, as a rank must before it waits for another.
  void launch_deferred(bool of_any_group = true) const;
  Messages& messages() const;
  void barrier() const;

  at::Tensor all_reduce(const at::Tensor& x, const c10d::ReduceOp& op) const;
  at::Tensor reduce_scatter(const at::Tensor& x, const c10d::ReduceOp& op) const;
  at::Tensor all_gather(const at::Tensor& x) const;
  at::Tensor all_to_all(const at::Tensor& x) const;
  at::Tensor broadcast(const at::Tensor& x, int64_t root) const;

  /// Exchanges parts of any sizes, which are counted in elements and lie one after another. Each is
  /// a multiple of `row`. It throws unless each rank sends what is expected.
  at::Tensor all_to_all(const at::Tensor& x, const std::vector<int64_t>& sent,
                        const std::vector<int64_t>& expected, int64_t row) const;

 private:
  struct Parts {
    int64_t longest;  // of those that any rank sends to another
    int64_t row;      // which divides them all
  };
  /// What those of one size of row have been. It is the same on every rank.
  struct Exchanges {
    int64_t longest = 0, capacity = 0;
  };
  at::Tensor exchange_slices(const at::Tensor& x, const std::vector<int64_t>& sent,
                             const std::vector<int64_t>& expected, int64_t longest) const;
  int64_t capacity_for(const Parts& parts) const;
  Parts compare_parts(const std::vector<int64_t>& sent, const std::vector<int64_t>& expected,
                      int64_t row) const;
  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) const;
  at::Tensor reduce(ops::Collective::Kind kind, const at::Tensor& x,
                    const c10d::ReduceOp& op) const;

  int size_;
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<Transport> transport_, for_host_tensors_;
  std::unique_ptr<Messages> messages_;
  mutable Memo<Exchanges> exchanges_{policy::kCollectives};
};

}  // namespace torch_tpu::distributed
