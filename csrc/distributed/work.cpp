#include "distributed/work.h"

#include "device/bridge.h"

namespace torch_tpu::distributed {
namespace {

class Recorded final : public c10d::Work {
 public:
  Recorded(std::vector<at::Tensor> results, std::optional<execution::PutOff> put_off)
      : results_(std::move(results)), put_off_(std::move(put_off)) {
    finish();
  }

  bool isCompleted() override {
    if (!put_off_ || put_off_->is_launched()) return true;
    start();
    return false;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (!put_off_) return true;
    if (timeout != kNoTimeout) start();
    device::translated([&] {
      if (!launching_.valid()) return put_off_->launch();
      require<Error::Kind::Distributed>(
          timeout == kNoTimeout || launching_.wait_for(timeout) == std::future_status::ready,
          "The other ranks did not reach a collective in ", timeout.count(), " ms");
      wait_interruptibly(launching_);
      launching_.get();
    });
    return true;
  }

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  void start() {
    if (!launching_.valid())
      launching_ = in_background([put_off = put_off_] {
        if (put_off) put_off->launch();
      });
  }

  std::vector<at::Tensor> results_;
  std::optional<execution::PutOff> put_off_;
  std::shared_future<void> launching_;
};

}  // namespace

WorkPointer recorded(std::vector<at::Tensor> results, std::optional<execution::PutOff> put_off) {
  return c10::make_intrusive<Recorded>(std::move(results), std::move(put_off));
}

}  // namespace torch_tpu::distributed
