#include "execution/dry_run.h"

#include "execution/executor.h"
#include "execution/recipe.h"
#include "trace/snapshot.h"

namespace torch_tpu::execution {
namespace {

class DryRun : public Executor {
 public:
  explicit DryRun(ops::Target target) : target_(std::move(target)), snapshot_(Snapshot::take()) {}

  const ops::Target& target() const override { return target_; }
  Purpose purpose() const override { return Purpose::Price; }

  void touch(Storage& storage) override {
    const ArrayRef real(storage.value());
    snapshot_.touch(storage);
    if (storage.value() == real.get() || real->type->bytes() > policy::kMostRecipeBytes) return;
    storage.value()->recipe = Recipes(ancestors({&real, 1})).of(*real.get());
  }

  ArrayRef readable(Storage& storage, ArrayRef launched) override {
    if (ArrayRef real = snapshot_.real_value(storage)) return real;
    Recipe* recipe = launched->recipe.get();
    if (recipe == nullptr || !recipe->is_exact) {
      require(++placeholders_ <= policy::kMostPlaceholders, "One step has read ",
              policy::kMostPlaceholders,
              " values that torch_tpu.estimate does not compute. If this loop waits for one to "
              "change, give it a fixed number of trips.");
      report({"placeholder", str(launched->type->dtype, launched->type->dims), Event::now()});
    }
    return recipe == nullptr ? ArrayRef() : evaluator_.value(*recipe, storage.device());
  }

  bool launch(Lock& /*lock*/, const std::shared_ptr<Program>& program, const Segment& segment,
              Trace& /*trace*/, size_t /*steps*/, const Rendezvous& /*rendezvous*/) override {
    DryLaunch launch{program->code->source, snapshot_.resident_bytes()};
    for (const Array* input : segment.inputs) {
      launch.other_bytes = std::max<int64_t>(launch.other_bytes - input->type->bytes(), 0);
      launch.reads.push_back(input->storage);
    }
    for (const ArrayRef& output : pretend(segment, program->outputs))
      launch.writes.push_back(output ? output->storage : 0);
    launches_.push_back(std::move(launch));
    programs.bookkeeping.note_launch(*program);
    return true;
  }

  bool evaluate(const HostProgram& /*program*/, const Segment& segment, int /*device*/) override {
    pretend(segment, segment.outputs);
    return true;
  }

  void begin_step() { placeholders_ = 0; }
  std::vector<DryLaunch> take_launches() {
    begin_step();
    return std::exchange(launches_, {});
  }

 protected:
  // Gives its outputs.
  static std::vector<ArrayRef> pretend(const Segment& segment,
                                       const std::vector<graph::Slot>& returned) {
    std::vector<ArrayRef> outputs = segment.hold(returned);
    Recipes recipes(segment.nodes);
    for (const ArrayRef& output : outputs) {
      if (output) output->recipe = recipes.of(*output.get());
    }
    std::move(recipes).copy_sources();
    for (Node* node : segment.pinned()) node->unpin();
    for (const ArrayRef& output : outputs) {
      if (output) output->resolve({}, Snapshot::phantom_error());
    }
    return outputs;
  }

 private:
  ops::Target target_;
  Snapshot& snapshot_;
  Evaluator evaluator_;
  std::vector<DryLaunch> launches_;
  size_t placeholders_ = 0;
};

class Planning final : public DryRun {
 public:
  using DryRun::DryRun;

  Buckets* buckets() override { return &buckets_; }
  PartCache* parts() override { return &parts_; }
  std::function<void(Code&)> foresight() override {
    if (has_process_group()) return nullptr;
    return [this](Code& code) { keep(code); };
  }

  void load(Program& program, const graph::Graph& /*graph*/, const Device& /*device*/) override {
    keep(*program.code);
  }

  bool launch(Lock& /*lock*/, const std::shared_ptr<Program>& program, const Segment& segment,
              Trace& /*trace*/, size_t /*steps*/, const Rendezvous& /*rendezvous*/) override {
    const std::vector<ArrayRef> outputs = pretend(segment, program->outputs);
    for (size_t i = 0; program->fit && i < outputs.size(); ++i) {
      if (outputs[i]) outputs[i]->padding = program->fit->outputs[i];
    }
    programs.count_launch(*program);
    return true;
  }

  std::vector<Source> take_programs() {
    begin_step();
    const std::scoped_lock lock(mutex_);
    return std::exchange(sources_, {});
  }

 private:
  void keep(Code& code) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(code.is_loaded, true)) sources_.push_back(code.source);
  }

  Buckets buckets_;
  PartCache parts_;
  std::mutex mutex_;
  std::vector<Source> sources_;
};

}  // namespace

void begin_planning(const ops::Target& target) {
  const Lock lock = global_lock();
  Executor::current() = std::make_shared<Planning>(target);
}

bool is_planning() { return dynamic_cast<Planning*>(Executor::current().get()) != nullptr; }

std::vector<Source> take_planned_programs() {
  const Lock lock = global_lock();
  return dynamic_cast<Planning&>(*Executor::current()).take_programs();
}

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

std::vector<DryLaunch> take_dry_launches() {
  const Lock lock = global_lock();
  return dynamic_cast<DryRun&>(*Executor::current()).take_launches();
}

}  // namespace torch_tpu::execution
