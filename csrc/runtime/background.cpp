#include "runtime/background.h"

#include <deque>
#include <mutex>

#include "base/interruption.h"

namespace torch_tpu::runtime {
namespace {

// Its thread lives only while it has work.
class Worker {
 public:
  static Worker& get() {
    static auto& instance = *new Worker;  // its thread may outlive static destructors
    return instance;
  }

  void push(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    if (is_running_) return;
    detach([this] { run(); });
    is_running_ = true;
  }

 private:
  void run() {
    while (const std::function<void()> job = next()) job();
  }

  std::function<void()> next() {
    const std::scoped_lock lock(mutex_);
    is_running_ = !jobs_.empty();
    if (!is_running_) return nullptr;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::deque<std::function<void()>> jobs_;
  bool is_running_ = false;
};

}  // namespace

std::shared_ptr<const BackgroundCompile> compile_in_background(
    std::function<std::shared_ptr<const LoadedProgram>()> compile) {
  const auto task = std::make_shared<std::packaged_task<std::shared_ptr<const LoadedProgram>()>>(
      std::move(compile));
  auto result = std::make_shared<const BackgroundCompile>(task->get_future());
  Worker::get().push([task, wanted = std::weak_ptr(result)] {
    if (!wanted.expired()) (*task)();
  });
  return result;
}

void await_background_compiles() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  Worker::get().push([reached] { reached->set_value(); });
  wait_interruptibly(future);
}

}  // namespace torch_tpu::runtime
