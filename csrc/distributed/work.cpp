#include "distributed/work.h"

#include "base/interruption.h"

namespace torch_tpu::distributed {
namespace {

class Finished final : public c10d::Work {
 public:
  explicit Finished(std::vector<at::Tensor> results) : results_(std::move(results)) { finish(); }

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

// A message in either direction. With no destination, it is one that this rank sends.
class MessageWork final : public c10d::Work {
 public:
  MessageWork(std::future<Channel::Message> message, at::Tensor destination)
      : message_(message.share()), destination_(std::move(destination)) {}

  bool isCompleted() override {
    return message_.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
           wait(kNoTimeout);
  }
  int sourceRank() const override { return message_.get().source; }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK_WITH(
        DistBackendError,
        timeout == kNoTimeout || message_.wait_for(timeout) == std::future_status::ready,
        "A send or receive did not finish in ", timeout.count(), " ms");
    const Channel::Message& message = message_.get();
    if (!destination_.defined()) return true;
    TORCH_CHECK_WITH(DistBackendError, message.bytes.nbytes() == destination_.nbytes(), "Rank ",
                     message.source, " sent ", message.bytes.nbytes(), " bytes to a tensor of ",
                     destination_.nbytes());
    const at::Tensor to = std::exchange(destination_, {}).detach();
    if (to.numel() > 0) to.copy_(message.bytes.view(to.scalar_type()).view(to.sizes()));
    return true;
  }

 private:
  std::shared_future<Channel::Message> message_;
  at::Tensor destination_;
};

}  // namespace

WorkPointer finished(std::vector<at::Tensor> results) {
  return c10::make_intrusive<Finished>(std::move(results));
}

WorkPointer sending(Channel& channel, const at::Tensor& x, int to, int tag) {
  auto sent = in_background([parts = channel.send(x, to, tag), source = channel.gloo().getRank()] {
    for (const WorkPointer& part : parts) part->wait();
    return Channel::Message{.source = source};
  });
  return c10::make_intrusive<MessageWork>(std::move(sent), at::Tensor());
}

WorkPointer receiving(Channel& channel, const at::Tensor& x, std::optional<int> from, int tag) {
  return c10::make_intrusive<MessageWork>(channel.receive(from, tag), x);
}

}  // namespace torch_tpu::distributed
