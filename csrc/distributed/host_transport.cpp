#include "device/bridge.h"
#include "distributed/channel.h"
#include "distributed/transport.h"
#include "execution/dry_run.h"

namespace torch_tpu::distributed {
namespace {

c10d::ReduceOp gloo_reduction(ops::Collective::Reduction reduction) {
  using enum c10d::ReduceOp::RedOpType;
  return std::array{SUM, PRODUCT, MIN, MAX, BAND, BOR, BXOR}[static_cast<size_t>(reduction)];
}

// From the bytes of a value of `type`, which it may write over, to those of the result.
at::Tensor over_gloo(Channel& channel, const ops::Collective& collective, const hlo::Type& type,
                     at::Tensor bytes) {
  using enum ops::Collective::Kind;
  const std::string description = collective.describe(type);
  channel.meet(description);
  c10d::Backend& gloo = channel.gloo();
  at::Tensor result = bytes;
  if (collective.kind == AllGather || collective.kind == AllToAll) {
    result =
        at::empty({bytes.numel() * (collective.kind == AllGather ? gloo.getSize() : 1)}, at::kByte);
  }
  channel.wait(
      [&] {
        std::vector<int64_t> even;
        if (collective.kind == AllGather) return gloo._allgather_base(result, bytes);
        if (collective.kind == AllToAll) return gloo.alltoall_base(result, bytes, even, even);
        std::vector tensors{bytes};
        if (collective.kind == Broadcast)
          return gloo.broadcast(tensors, {.rootRank = collective.root});
        tensors[0] = bytes.view(device::to_scalar_type(type.dtype));
        return gloo.allreduce(tensors, {.reduceOp = gloo_reduction(collective.reduction)});
      },
      description);
  return collective.kind == ReduceScatter ? result.chunk(gloo.getSize())[gloo.getRank()] : result;
}

// Only a collective that is not to wait is recorded.
class HostTransport final : public Transport {
 public:
  explicit HostTransport(const std::shared_ptr<Channel>& channel)
      : Transport(channel, channel->gloo().getRank(), hlo::range(channel->gloo().getSize())),
        channel_(channel) {}

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override {
    if (device::on_device(x) && Asynchronous::current() != nullptr && !execution::in_dry_run())
      return Transport::run(collective, x);
    if (device::on_device(x)) launch_deferred(true);
    const at::Tensor result = over_gloo(*channel_, collective, type_of(x), host_bytes(x));
    std::vector<int64_t> sizes = x.sizes().vec();
    if (!sizes.empty()) sizes[0] = -1;
    return result.view(x.scalar_type()).view(sizes).to(x.device());
  }

 private:
  ops::Operation operation(const ops::Collective& collective,
                           const hlo::Type& type) const override {
    ops::Operation made = Transport::operation(collective, type);
    made.relay = [channel = channel_, collective, type](std::span<std::byte> own) {
      const at::Tensor result = for_the_core([&] {
        return over_gloo(*channel, collective, type,
                         at::from_blob(own.data(), {std::ssize(own)}, at::kByte));
      });
      const auto* first = static_cast<const std::byte*>(result.const_data_ptr());
      return std::vector(first, first + result.numel());
    };
    return made;
  }

  execution::Fusing fusing_of(const ops::Collective& /*collective*/) const override {
    return execution::Fusing::Never;
  }

  std::shared_ptr<Channel> channel_;
};

}  // namespace

std::unique_ptr<Transport> through_the_host(const std::shared_ptr<Channel>& channel) {
  return std::make_unique<HostTransport>(channel);
}

}  // namespace torch_tpu::distributed
