#include "execution/dry_run.h"

#include "execution/executor.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {
namespace {

class DryRun final : public Executor {
 public:
  explicit DryRun(const ops::Target& target) : target_(target), snapshot_(Snapshot::take()) {}

  const ops::Target& target() const override { return target_; }
  void touch(Storage& storage) override { snapshot_.touch(storage); }

  ArrayRef readable(Storage& storage, ArrayRef launched) override {
    ArrayRef real = snapshot_.real_value(storage);
    if (!real) log.placeholders.push_back(*launched->type);
    return real;
  }

  bool launch(Lock& /*lock*/, const std::shared_ptr<Program>& program, const Segment& segment,
              Trace& /*trace*/, size_t /*steps*/) override {
    int64_t bytes = snapshot_.resident_bytes();
    for (const Array* input : segment.inputs) bytes -= input->type->bytes();
    const std::vector<ArrayRef> outputs = segment.hold(program->outputs);
    for (Node* node : segment.pinned()) node->unpin();
    for (const ArrayRef& output : outputs) {
      if (output) output->resolve({}, Snapshot::phantom_error());
    }
    log.launches.push_back({program, std::max<int64_t>(bytes, 0)});
    return true;
  }

  DryRunLog log;

 private:
  ops::Target target_;
  Snapshot& snapshot_;
};

}  // namespace

void begin_dry_run(const ops::Target& target) {
  const Lock lock = global_lock();
  Executor::current() = std::make_shared<DryRun>(target);
}

void end_dry_run() {
  const Lock lock = global_lock();
  Snapshot::restore();
  Executor::current() = device_executor();
}

bool in_dry_run() { return Snapshot::current() != nullptr; }

DryRunLog take_dry_run_log() {
  const Lock lock = global_lock();
  return std::exchange(dynamic_cast<DryRun&>(*Executor::current()).log, {});
}

}  // namespace torch_tpu::execution
