#include "distributed/transport.h"

#include "device/autograd.h"
#include "device/bridge.h"
#include "distributed/channel.h"
#include "runtime/runtime.h"

namespace torch_tpu::distributed {
namespace {

thread_local int unfused = 0;
thread_local Asynchronous* asynchronous = nullptr;

class ChannelPeers final : public ops::Peers {
 public:
  ChannelPeers(hlo::Dims devices, int rank, std::shared_ptr<Channel> channel)
      : Peers(std::move(devices), rank, channel ? channel->timeout() : kNoTimeout),
        channel_(std::move(channel)) {}

  ops::Proposal meet(ops::Proposal proposal, const std::string& description) override {
    return for_the_core([&] { return channel_->meet(proposal, abandoned, description); });
  }

 private:
  std::shared_ptr<Channel> channel_;
};

}  // namespace

Unfused::Unfused() { ++unfused; }
Unfused::~Unfused() { --unfused; }

Asynchronous::Asynchronous(bool in_force) {
  if (in_force && asynchronous == nullptr) asynchronous = this;
}
Asynchronous::~Asynchronous() {
  if (asynchronous == this) asynchronous = nullptr;
}
Asynchronous* Asynchronous::current() { return asynchronous; }

hlo::Type type_of(const at::Tensor& x) {
  return {device::to_dtype(x.scalar_type()), x.sizes().vec()};
}

Transport::Transport(std::shared_ptr<Channel> channel, int rank, hlo::Dims devices)
    : peers_(std::make_shared<ChannelPeers>(std::move(devices), rank, std::move(channel))) {}

at::Tensor Transport::run(const ops::Collective& collective, const at::Tensor& x) {
  const hlo::Type type = type_of(x);
  const auto found = operations_.get(Digest().add(collective.describe(type)),
                                     [&] { return operation(collective, type); });
  at::Tensor result = at::empty(found->results[0].dims, x.options());
  trace::Origin origin = device::current_origin();
  origin.alone = asynchronous != nullptr;
  const auto put_off = execution::collective(found, device::view_of(x), device::view_of(result),
                                             origin, fusing_of(collective));
  if (put_off) asynchronous->put_off = put_off;
  return result;
}

void Transport::launch_deferred(bool of_any_group) {
  const runtime::EventScope events;
  runtime::Lock lock = runtime::global_lock();
  execution::launch_collectives(lock, device_, {.group = of_any_group ? nullptr : peers_.get()});
}

ops::Operation Transport::operation(const ops::Collective& collective,
                                    const hlo::Type& type) const {
  return collective.on(type, peers_);
}

execution::Fusing Transport::fusing_of(const ops::Collective& collective) const {
  using enum execution::Fusing;
  using Kind = ops::Collective::Kind;
  if (unfused > 0) return Never;
  if (device::in_spmd_region()) return Promised;
  if (device::ranks_are_likely_alike()) return Likely;
  const bool copies = collective.kind == Kind::AllGather || collective.kind == Kind::Broadcast;
  return copies ? AlsoBeforeSteps : InSteps;
}

}  // namespace torch_tpu::distributed
