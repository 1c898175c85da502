#include "distributed/links.h"

#include "device/bridge.h"
#include "distributed/transport.h"
#include "execution/dry_run.h"

namespace torch_tpu::distributed {
namespace {

thread_local int agreed_launch_id = 0;

// The two have met by the time that their program is launched.
class Pair final : public ops::Peers {
 public:
  using Peers::Peers;
  ops::Proposal meet(ops::Proposal proposal, const std::string& /*description*/) override {
    proposal.launch_id = agreed_launch_id;
    return proposal;
  }
};

}  // namespace

// A TPU's float64 has no bits to send.
int64_t Links::mark(const at::Tensor& x) {
  if (!device::on_device(x) || x.is_complex() || x.scalar_type() == at::kDouble ||
      std::cmp_less(x.nbytes(), policy::kFewestMessageBytes) || execution::in_dry_run()) {
    return 0;
  }
  return ops::Proposal::mark(Digest().add(str(type_of(x))));
}

// It is a broadcast, which libtpu is known to take, and which between two costs what a copy does.
std::shared_ptr<const ops::Operation> Links::operation_for(const Talk& talk,
                                                           const hlo::Type& type) {
  return operations_.get(Digest().add(talk.source).add(talk.target).add(str(type)), [&] {
    auto pair = std::make_shared<Pair>(hlo::Dims{devices_[talk.source], devices_[talk.target]},
                                       rank_ == talk.source ? 0 : 1, timeout_);
    return ops::Collective{ops::Collective::Kind::Broadcast}.on(type, std::move(pair));
  });
}

// Each keeps its device from other collectives until both have launched, so all devices run what
// they share in one order. The lower rank goes first, and so no ring of ranks waits for itself.
std::optional<at::Tensor> Links::carry(const Talk& talk, const at::Tensor& x) {
  const bool leads = rank_ == std::min(talk.source, talk.target);
  if (!leads && !talk.hear()) return std::nullopt;
  const auto agree = [&](bool is_free) {
    talk.say(is_free);
    return is_free && (!leads || talk.hear());
  };
  const at::Tensor result = device::Layout(x).allocate(x.device().index());
  agreed_launch_id = talk.launch_id;
  const bool carried = device::translated([&] {
    return execution::collective_aside(operation_for(talk, type_of(x)), device::view_of(x),
                                       device::view_of(result), agree);
  });
  return carried ? std::optional(result) : std::nullopt;
}

}  // namespace torch_tpu::distributed
