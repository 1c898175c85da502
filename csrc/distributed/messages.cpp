#include "distributed/messages.h"

#include "device/bridge.h"
#include "execution/transfers.h"

namespace torch_tpu::distributed {
namespace {

// A message is an envelope under the user's tag. The rest has two tags of its own, one for each
// way.
constexpr int kNumbers = (Channel::kMeetingTag - Channel::kFirstOwnTag) / 2;

struct Envelope {
  int64_t bytes, number, source, mark;
};
constexpr int64_t kEnvelopeWords = sizeof(Envelope) / sizeof(int64_t);

// One rank's end of a message whose envelope both have.
class Line {
 public:
  Line(std::shared_ptr<Channel> channel, const Envelope& envelope, int target)
      : channel_(std::move(channel)), envelope_(envelope), target_(target) {}

  void send(const at::Tensor& x) const {
    std::vector tensors{x};
    channel_->gloo().send(tensors, other(), tag(is_source()))->wait();
  }
  at::Tensor receive(int64_t bytes) const {
    std::vector tensors{at::empty({bytes}, at::kByte)};
    channel_->gloo().recv(tensors, other(), tag(!is_source()))->wait();
    return tensors[0];
  }

  Links::Talk talk() const {
    const Digest id = Digest().add(channel_->name()).add(envelope_.source).add(envelope_.number);
    return {static_cast<int>(envelope_.source), target_, Channel::launch_id(id.high),
            [this](bool yes) { send(at::full({1}, yes, at::kByte)); },
            [this] { return receive(1).item<bool>(); }};
  }

 private:
  bool is_source() const { return channel_->gloo().getRank() == envelope_.source; }
  int other() const { return is_source() ? target_ : static_cast<int>(envelope_.source); }
  int tag(bool of_source) const {
    return Channel::kFirstOwnTag + static_cast<int>(envelope_.number) + (of_source ? 0 : kNumbers);
  }

  std::shared_ptr<Channel> channel_;
  Envelope envelope_;
  int target_;
};

struct Arrival {
  at::Tensor elements;  // on the device, or as bytes on the host
  int source;
};

// With no destination, it is a message that this rank sends.
class MessageWork final : public c10d::Work {
 public:
  MessageWork(std::future<Arrival> arrival, at::Tensor destination)
      : arrival_(arrival.share()), destination_(std::move(destination)) {}

  bool isCompleted() override {
    return arrival_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
           wait(kNoTimeout);
  }
  int sourceRank() const override { return arrival_.get().source; }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK_WITH(
        DistBackendError,
        timeout == kNoTimeout || arrival_.wait_for(timeout) == std::future_status::ready,
        "A send or receive did not finish in ", timeout.count(), " ms");
    const auto& [elements, source] = arrival_.get();
    if (!destination_.defined()) return true;
    TORCH_CHECK_WITH(DistBackendError, elements.nbytes() == destination_.nbytes(), "Rank ", source,
                     " sent ", elements.nbytes(), " bytes to a tensor of ", destination_.nbytes());
    const at::Tensor to = std::exchange(destination_, {}).detach();
    if (to.numel() > 0) to.copy_(elements.view(to.scalar_type()).view(to.sizes()));
    return true;
  }

 private:
  std::shared_future<Arrival> arrival_;
  at::Tensor destination_;
};

}  // namespace

WorkPointer Messages::send(const at::Tensor& x, int to, int tag) {
  TORCH_CHECK_VALUE(tag >= 0 && tag < Channel::kFirstOwnTag, "tag must be from 0 to ",
                    Channel::kFirstOwnTag - 1);
  const Envelope envelope{static_cast<int64_t>(x.nbytes()), sent_++ & (kNumbers - 1),
                          channel_->gloo().getRank(), links_ ? Links::mark(x) : 0};
  const at::Tensor copy =
      envelope.mark == 0 ? host_bytes(x) : x.clone(at::MemoryFormat::Contiguous);
  if (envelope.mark != 0)
    device::translated([&] { execution::settle(device::storage_of(copy.storage())); });
  std::vector words{at::tensor({envelope.bytes, envelope.number, envelope.source, envelope.mark})};
  auto sent = in_background([announced = channel_->gloo().send(words, to, tag),
                             line = Line(channel_, envelope, to), links = links_, copy] {
    announced->wait();
    const Links::Talk talk = line.talk();
    if (copy.is_cpu()) {
      line.send(copy);
    } else if (!talk.hear() || !links->carry(talk, copy)) {
      line.send(host_bytes(copy));
    }
    return Arrival{.source = talk.source};
  });
  return c10::make_intrusive<MessageWork>(std::move(sent), at::Tensor());
}

WorkPointer Messages::receive(const at::Tensor& x, std::optional<int> from, int tag) {
  const int64_t mark = links_ ? Links::mark(x) : 0;
  std::vector words{at::empty({kEnvelopeWords}, at::kLong)};
  c10d::Backend& gloo = channel_->gloo();
  // The sender's wait ends only once the elements have been asked for.
  auto arrival = in_background(
      [announced = from ? gloo.recv(words, *from, tag) : gloo.recvAnysource(words, tag), words,
       channel = channel_, links = links_, mark,
       like = mark == 0 ? at::Tensor() : at::empty(x.sizes(), x.options())] {
        announced->wait();
        const auto* word = words[0].const_data_ptr<int64_t>();
        const Envelope envelope{word[0], word[1], word[2], word[3]};
        const Line line(channel, envelope, channel->gloo().getRank());
        const Links::Talk talk = line.talk();
        if (envelope.mark != 0) talk.say(envelope.mark == mark);
        std::optional<at::Tensor> elements;
        if (envelope.mark != 0 && envelope.mark == mark) elements = links->carry(talk, like);
        return Arrival{elements ? *elements : line.receive(envelope.bytes), talk.source};
      });
  return c10::make_intrusive<MessageWork>(std::move(arrival), x);
}

}  // namespace torch_tpu::distributed
