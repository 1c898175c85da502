#include "execution/schedule.h"

#include "base/memo.h"
#include "execution/repadding.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

// Parts take the same few offsets and rates again and again, and an upload costs as much as a
// launch.
class UploadedWords {
 public:
  static UploadedWords& get() {
    static auto& instance = *new UploadedWords;  // buffers must not outlive their plugin
    return instance;
  }

  std::shared_ptr<const pjrt::Buffer> on(int device, const std::vector<uint32_t>& words) {
    Digest key = Digest().add(device).add(words.size());
    for (uint32_t word : words) key.add(word);
    std::unique_lock lock(mutex_);
    if (const auto* known = buffers_.find(key)) return *known;
    lock.unlock();
    auto buffer = std::make_shared<const pjrt::Buffer>(Runtime::get().upload(
        device, {hlo::DType::U32, {std::ssize(words)}}, pjrt::HostData::of(words)));
    lock.lock();
    return buffers_.insert(key, std::move(buffer));
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    buffers_.clear();
  }

 private:
  std::mutex mutex_;
  Memo<std::shared_ptr<const pjrt::Buffer>> buffers_{policy::kUploadedWords};
};
[[maybe_unused]] const auto words_unloader =
    unloaders().emplace_back(+[] { UploadedWords::get().clear(); });

class ScheduleRun {
 public:
  ScheduleRun(const Schedule& schedule, std::span<const ArrayRef> inputs,
              std::span<const ops::Number> scalars, int device)
      : schedule_(schedule),
        scalars_(scalars),
        index_(device),
        device_(Runtime::get().device(device)),
        values_(schedule.last_steps.size()) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      values_[i].input = &inputs[i]->buffer;
      values_[i].padding = inputs[i]->padding;
      alive_bytes_ += inputs[i]->type->bytes();
    }
    events_.reserve(schedule.steps.size());
  }

  std::optional<Schedule::Launched> run() {
    for (const Schedule::Step& step : schedule_.steps) {
      try {
        launch(step);
      } catch (const Error& error) {
        if (error.kind() != Error::Kind::OutOfMemory) throw;
        await_until_in_flight(0);
        device_.queue.await_all();
        launch(step);
      }
    }
    for (const pjrt::Buffer& flag : flags_) {
      int32_t failed = 0;
      flag.read(std::as_writable_bytes(std::span(&failed, 1)));
      if (failed != 0) return std::nullopt;
    }
    if (!flags_.empty()) ++stats().host_syncs;

    Schedule::Launched launched{.launch = {.done = std::move(events_.back().first)},
                                .peak_bytes = peak_bytes_};
    for (size_t i = awaited_; i + 1 < events_.size(); ++i)
      launched.earlier.push_back(std::move(events_[i].first));
    for (uint32_t output : schedule_.outputs) {
      launched.launch.outputs.push_back(std::move(values_[output].computed));
      launched.paddings.push_back(values_[output].padding);
    }
    return launched;
  }

 private:
  struct Value {
    const pjrt::Buffer* input = nullptr;
    pjrt::Buffer computed, moved;
    std::shared_ptr<const bounds::Padding> padding, moved_padding;
    int64_t bytes = 0;  // that dropping it frees
  };

  PJRT_Buffer* argument(Value& value, const hlo::Type& type,
                        const std::shared_ptr<const bounds::Padding>& padding) const {
    const pjrt::Buffer& buffer = value.input != nullptr ? *value.input : value.computed;
    if (same_padding(value.padding, padding)) return buffer.get();
    if (!value.moved || !same_padding(value.moved_padding, padding)) {
      value.moved = repadded(type, buffer, value.padding.get(), padding.get(), index_);
      value.moved_padding = padding;
    }
    return value.moved.get();
  }

  void launch(const Schedule::Step& step) {
    const Program& program = *step.part->program;
    arguments_.clear();
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      arguments_.push_back(
          argument(values_[step.inputs[i]], step.part->inputs[i], program.padding_of(i)));
    }
    std::shared_ptr<const pjrt::Buffer> scalars, lengths;
    if (!program.packing.uses().empty()) {
      own_scalars_.clear();
      for (uint32_t place : step.scalars) own_scalars_.push_back(scalars_[place]);
      scalars = UploadedWords::get().on(index_, program.packing.pack(own_scalars_));
      arguments_.push_back(scalars->get());
    }
    if (program.fit && !program.fit->lengths.empty()) {
      lengths = UploadedWords::get().on(index_, program.fit->lengths);
      arguments_.push_back(lengths->get());
    }

    const LoadedProgram& loaded = *program.code->loaded;
    const int64_t bytes = loaded.memory.total() - loaded.memory.arguments;
    await_until_in_flight(device_.memory_bytes / policy::kPartsInFlightShare);
    check_room(index_, bytes);
    auto [outputs, done] = loaded.executable.launch(device_.handle, arguments_, {},
                                                    step.outputs.size() + (program.faults ? 1 : 0));
    ++stats().launches;
    if (program.faults) flags_.push_back(std::move(outputs.back()));
    peak_bytes_ = std::max(peak_bytes_, alive_bytes_ + bytes);
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      Value& value = values_[step.outputs[i]];
      value.computed = std::move(outputs[i]);
      if (program.fit) value.padding = program.fit->outputs[i];
      alive_bytes_ += value.bytes = program.output_bytes[i];
    }
    for (const auto* used : {&step.inputs, &step.outputs}) {
      for (uint32_t value : *used) {
        if (schedule_.last_steps[value] == events_.size())
          alive_bytes_ -= std::exchange(values_[value], {}).bytes;
      }
    }
    events_.emplace_back(std::move(done), bytes);
    bytes_in_flight_ += bytes;
  }

  // A launch takes its memory at once, and a value that is dropped keeps its own until it is used.
  void await_until_in_flight(int64_t bytes) {
    for (; bytes_in_flight_ > bytes; ++awaited_) {
      events_[awaited_].first.wait();
      bytes_in_flight_ -= events_[awaited_].second;
    }
  }

  const Schedule& schedule_;
  std::span<const ops::Number> scalars_;
  int index_;
  Device& device_;
  std::vector<Value> values_;
  std::vector<pjrt::Buffer> flags_;
  std::vector<std::pair<pjrt::Event, int64_t>> events_;  // of each step so far, with its bytes
  size_t awaited_ = 0;
  int64_t bytes_in_flight_ = 0, alive_bytes_ = 0, peak_bytes_ = 0;
  std::vector<PJRT_Buffer*> arguments_;
  std::vector<ops::Number> own_scalars_;
};

}  // namespace

std::optional<Schedule::Launched> Schedule::launch(std::span<const ArrayRef> inputs,
                                                   std::span<const ops::Number> scalars,
                                                   int device) const {
  return ScheduleRun(*this, inputs, scalars, device).run();
}

}  // namespace torch_tpu::execution
