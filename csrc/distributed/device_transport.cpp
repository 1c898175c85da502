#include "device/bridge.h"
#include "distributed/channel.h"
#include "distributed/links.h"
#include "distributed/transport.h"
#include "execution/dry_run.h"

namespace torch_tpu::distributed {
namespace {

class DeviceTransport final : public Transport {
 public:
  DeviceTransport(const std::shared_ptr<Channel>& channel, const hlo::Dims& devices)
      : Transport(channel, channel->gloo().getRank(), devices),
        links_(std::make_shared<Links>(devices, channel->gloo().getRank(), channel->timeout())) {}

  std::shared_ptr<Links> links() override { return links_; }

 private:
  std::shared_ptr<Links> links_;
};

class StandIn final : public Transport {
 public:
  using Transport::Transport;

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override {
    using Kind = ops::Collective::Kind;
    using Reduction = ops::Collective::Reduction;
    if (execution::in_dry_run() && device::on_device(x)) return Transport::run(collective, x);
    const int64_t size = std::ssize(peers().devices);
    const bool splits = collective.kind == Kind::ReduceScatter || collective.kind == Kind::AllToAll;
    const at::Tensor part = splits ? x.chunk(size)[peers().rank] : x;
    if (collective.kind == Kind::AllGather || collective.kind == Kind::AllToAll) {
      return part.unsqueeze(0).expand(hlo::concat({size}, part.sizes().vec())).flatten(0, 1);
    }
    if (collective.kind == Kind::Broadcast) return part.clone();
    if (collective.reduction == Reduction::Sum) return part * size;
    if (collective.reduction == Reduction::Product) return part.pow(size);
    return collective.reduction == Reduction::Xor ? part * (size % 2) : part.clone();
  }
};

}  // namespace

std::unique_ptr<Transport> on_the_device(const std::shared_ptr<Channel>& channel,
                                         const hlo::Dims& devices) {
  return std::make_unique<DeviceTransport>(channel, devices);
}

std::unique_ptr<Transport> standing_in(int rank, hlo::Dims devices) {
  return std::make_unique<StandIn>(nullptr, rank, std::move(devices));
}

}  // namespace torch_tpu::distributed
