#include "base/memo.h"
#include "base/policy.h"
#include "device/autograd.h"
#include "device/bridge.h"
#include "distributed/channel.h"
#include "distributed/transport.h"
#include "execution/dry_run.h"
#include "execution/recorder.h"
#include "runtime/runtime.h"

namespace torch_tpu::distributed {
namespace {

class ChannelPeers final : public ops::Peers {
 public:
  ChannelPeers(hlo::Dims devices, std::shared_ptr<Channel> channel)
      : Peers(std::move(devices), channel ? channel->timeout() : kNoTimeout),
        channel_(std::move(channel)) {}

  int meet(const Digest& program, const std::string& description) override {
    try {
      return channel_->meet(program, description);
    } catch (const c10::Error& error) {
      throw Error(Error::Kind::Distributed, error.what_without_backtrace());
    }
  }

 private:
  std::shared_ptr<Channel> channel_;
};

class DeviceTransport : public Transport {
 public:
  DeviceTransport(std::shared_ptr<Channel> channel, hlo::Dims devices)
      : peers_(std::make_shared<ChannelPeers>(std::move(devices), std::move(channel))) {}

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override {
    const auto operation =
        operation_for(collective, {device::to_dtype(x.scalar_type()), x.sizes().vec()});
    at::Tensor result = at::empty(operation->results[0].dims, x.options());
    const std::array operands{device::view_of(x)};
    const std::array results{device::view_of(result)};
    if (device::in_spmd_region()) {
      execution::record(operation, operands, {}, results, device::current_origin());
    } else {
      execution::run_alone(operation, operands[0], results[0], device::current_origin());
    }
    return result;
  }

 protected:
  int64_t size() const { return std::ssize(peers_->devices); }

 private:
  std::shared_ptr<const ops::Operation> operation_for(const ops::Collective& collective,
                                                      const hlo::Type& type) {
    const std::scoped_lock lock(mutex_);
    auto& known = operations_[Digest().add(collective.describe(type))];
    if (!known) {
      auto operation = std::make_shared<ops::Operation>(collective.on(type, peers_));
      operation->complete(runtime::Runtime::get().target());
      known = std::move(operation);
    }
    return known;
  }

  std::shared_ptr<ops::Peers> peers_;
  std::mutex mutex_;
  Memo<std::shared_ptr<const ops::Operation>> operations_{policy::kCollectives};
};

class StandIn final : public DeviceTransport {
 public:
  StandIn(int rank, hlo::Dims devices)
      : DeviceTransport(nullptr, std::move(devices)), rank_(rank) {}

  at::Tensor run(const ops::Collective& collective, const at::Tensor& x) override {
    using Kind = ops::Collective::Kind;
    using Reduction = ops::Collective::Reduction;
    if (execution::in_dry_run() && device::on_device(x)) return DeviceTransport::run(collective, x);
    const bool splits = collective.kind == Kind::ReduceScatter || collective.kind == Kind::AllToAll;
    const at::Tensor part = splits ? x.chunk(size())[rank_] : x;
    if (collective.kind == Kind::AllGather || collective.kind == Kind::AllToAll) {
      return part.unsqueeze(0).expand(hlo::concat({size()}, part.sizes().vec())).flatten(0, 1);
    }
    if (collective.kind == Kind::Broadcast) return part.clone();
    if (collective.reduction == Reduction::Sum) return part * size();
    if (collective.reduction == Reduction::Product) return part.pow(size());
    return collective.reduction == Reduction::Xor ? part * (size() % 2) : part.clone();
  }

 private:
  int rank_;
};

}  // namespace

std::unique_ptr<Transport> on_the_device(std::shared_ptr<Channel> channel, hlo::Dims devices) {
  return std::make_unique<DeviceTransport>(std::move(channel), std::move(devices));
}

std::unique_ptr<Transport> standing_in(int rank, hlo::Dims devices) {
  return std::make_unique<StandIn>(rank, std::move(devices));
}

}  // namespace torch_tpu::distributed
