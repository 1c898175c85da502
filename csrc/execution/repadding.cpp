#include "execution/repadding.h"

#include "base/interruption.h"
#include "base/memo.h"
#include "base/policy.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

using bounds::Padding;

// A move goes through the host, which needs no program, until it deserves one.
struct Move {
  int64_t times = 0, bytes = 0;
  std::shared_ptr<const LoadedProgram> program;

  bool deserves_program() const {
    return times > policy::kMostHostRepaddings || bytes > policy::kMostHostRepaddingBytes;
  }
};

Memo<Move>& moves() {
  static auto& all = *new Memo<Move>(policy::kRepaddingPrograms);
  return all;
}

auto& copies = *new std::vector<std::weak_ptr<Array::Repadded>>;

[[maybe_unused]] const auto move_unloader = unloaders().emplace_back(+[] {
  moves().clear();
  for (const auto& copy : copies) {
    if (copy.use_count() == 1) copy.lock()->buffer = {};
  }
});

bool needs_move(const std::shared_ptr<const Padding>& padding, const Array& array) {
  return !same_padding(padding, array.padding) && !(array.repadded && array.repadded->buffer &&
                                                    same_padding(padding, array.repadded->padding));
}

void read(const hlo::Type& type, const pjrt::Buffer& buffer, const Padding* padding,
          std::span<std::byte> destination) {
  if (padding == nullptr) {
    buffer.read(destination);
    return;
  }
  std::vector<std::byte> padded(hlo::Type{type.dtype, padding->bounds}.bytes());
  buffer.read(padded);
  padding->strip(padded, destination);
}

pjrt::Buffer move(const hlo::Type& type, const pjrt::Buffer& buffer, const Padding* present,
                  const Padding* wanted, bool is_uploaded, int device) {
  Runtime& runtime = Runtime::get();
  const Padding from = present != nullptr ? *present : Padding::none(type.dims);
  const Padding to = wanted != nullptr ? *wanted : Padding::none(type.dims);
  Digest key = Digest().add(static_cast<uint64_t>(type.dtype)).add(from.bounds).add(to.bounds);
  if (from.lengths != to.lengths) key.add(from.lengths).add(to.lengths);
  Move& move = moves()[key];
  ++move.times;
  move.bytes += type.bytes();

  const Uninterrupted holding_the_lock;
  if (!move.deserves_program()) {
    if (!is_uploaded) ++stats().host_syncs;
    std::vector<std::byte> bytes(type.bytes());
    runtime.device(device).queue.await_collectives();
    read(type, buffer, present, bytes);
    return upload_with_room(device, {type.dtype, to.bounds},
                            pjrt::HostData::of(to.apply(type.dtype, bytes)));
  }
  if (!move.program) {
    move.program = runtime.compiler().compile({repadding_program(type.dtype, from, to), 1});
  }
  ++stats().launches;
  return with_room(device, [&, program = move.program] {
    const std::array arguments{buffer.get()};
    return std::move(
        program->executable.launch(runtime.device(device).handle, arguments, {}, 1).outputs[0]);
  });
}

}  // namespace

bool same_padding(const std::shared_ptr<const Padding>& a,
                  const std::shared_ptr<const Padding>& b) {
  return a == b || (a && b && *a == *b);
}

pjrt::Buffer repadded(const hlo::Type& type, const pjrt::Buffer& buffer, const Padding* from,
                      const Padding* to, int device) {
  Runtime::get().device(device).queue.await_collectives();
  buffer.ready_event().wait();
  const Lock lock = global_lock();
  return move(type, buffer, from, to, false, device);
}

bool await_moved_inputs(Lock& lock, const Program& program, const Segment& segment, int device) {
  if (program.schedule) return false;
  std::vector<pjrt::Event> awaited;
  for (size_t i = 0; i < segment.inputs.size(); ++i) {
    if (needs_move(program.padding_of(i), *segment.inputs[i]) && !segment.inputs[i]->uploaded) {
      pjrt::Event ready = segment.inputs[i]->buffer.ready_event();
      if (!ready.ready()) awaited.push_back(std::move(ready));
    }
  }
  if (awaited.empty()) return false;
  const Unlocked unlocked(lock);
  Runtime::get().device(device).queue.await_collectives();
  for (const pjrt::Event& ready : awaited) ready.wait();
  return true;
}

const pjrt::Buffer& buffer_with(const std::shared_ptr<const Padding>& padding, Array& array,
                                int device) {
  if (same_padding(padding, array.padding)) return array.buffer;
  if (needs_move(padding, array)) {
    array.repadded = std::make_shared<Array::Repadded>(
        padding, move(*array.type, array.buffer, array.padding.get(), padding.get(), array.uploaded,
                      device));
    if (copies.size() == copies.capacity()) {
      std::erase_if(copies, [](const auto& copy) { return copy.expired(); });
      copies.reserve(2 * copies.size());  // or a list that stays nearly full is scanned every time
    }
    copies.push_back(array.repadded);
  }
  return array.repadded->buffer;
}

void read(const Array& array, std::span<std::byte> destination) {
  read(*array.type, array.buffer, array.padding.get(), destination);
}

}  // namespace torch_tpu::execution
