#include "device/bridge.h"
#include "distributed/channel.h"
#include "distributed/transport.h"

namespace torch_tpu::distributed {
namespace {

class HostTransport final : public Transport {
 public:
  explicit HostTransport(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override {
    using enum ops::Collective::Kind;
    const std::string description =
        collective.describe({device::to_dtype(x.scalar_type()), x.sizes().vec()});
    at::Tensor bytes = host_bytes(x);
    channel_->meet(description);
    c10d::Backend& gloo = channel_->gloo();
    const auto typed = [&](const at::Tensor& data) { return data.view(x.scalar_type()); };
    at::Tensor result = bytes;
    if (collective.kind == AllGather || collective.kind == AllToAll) {
      result = at::empty({bytes.numel() * (collective.kind == AllGather ? gloo.getSize() : 1)},
                         at::kByte);
    }
    channel_->wait(
        [&] {
          std::vector<int64_t> even;
          std::vector tensors{collective.kind == Broadcast ? bytes : typed(bytes)};
          if (collective.kind == AllGather) return gloo._allgather_base(result, bytes);
          if (collective.kind == AllToAll) return gloo.alltoall_base(result, bytes, even, even);
          if (collective.kind == Broadcast)
            return gloo.broadcast(tensors, {.rootRank = collective.root});
          return gloo.allreduce(tensors, {.reduceOp = gloo_reduction(collective.reduction)});
        },
        description);

    if (collective.kind == ReduceScatter) result = result.chunk(gloo.getSize())[gloo.getRank()];
    std::vector<int64_t> sizes = x.sizes().vec();
    if (!sizes.empty()) sizes[0] = -1;
    return typed(result).view(sizes).to(x.device());
  }

 private:
  static c10d::ReduceOp gloo_reduction(ops::Collective::Reduction reduction) {
    using enum c10d::ReduceOp::RedOpType;
    return std::array{SUM, PRODUCT, MIN, MAX, BAND, BOR, BXOR}[static_cast<size_t>(reduction)];
  }

  std::shared_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Transport> through_the_host(std::shared_ptr<Channel> channel) {
  return std::make_unique<HostTransport>(std::move(channel));
}

}  // namespace torch_tpu::distributed
