#include "graph/program.h"

#include <algorithm>

#include "base/policy.h"
#include "graph/memory_pressure.h"

namespace torch_tpu::graph {
namespace {

std::string describe(const Cut& cut) {
  if (cut.peers && cut.nodes.size() == 1) return cut.nodes[0]->operation->name;
  const auto bytes = [](const Node* node) { return node->operation->results[0].bytes(); };
  const ops::Operation& largest = *(*std::ranges::max_element(cut.nodes, {}, bytes))->operation;
  return str("a program of ", cut.nodes.size(), " op(s), whose largest result is ", largest.name,
             " of shape ", largest.results[0].dims, ',');
}

bool can_serve(const Program& program, const Cut& cut) {
  int64_t unwanted_bytes = 0;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (!std::ranges::binary_search(cut.outputs, program.outputs[i])) {
      unwanted_bytes += program.output_bytes[i];
    }
  }
  // It was compiled while hooks kept the activations, say.
  if (unwanted_bytes > program.spare_bytes) return false;
  return std::ranges::all_of(cut.outputs, [&](uint32_t index) {
    const Array& output = *cut.values[index];
    return std::ranges::binary_search(program.outputs, index) ||
           (!*program.needs_all_outputs && output.references == output.holders + output.uses);
  });
}

}  // namespace

PJRT_Buffer* ScalarBuffer::on(int device, std::vector<uint32_t> words) {
  if (device != device_ || words != words_) {
    buffer_ =
        upload_with_room(device, {hlo::DType::U32, {std::ssize(words)}}, pjrt::HostData::of(words));
    words_ = std::move(words);
    device_ = device;
  }
  return buffer_.get();
}

Code::Code(const hlo::Builder& builder, const hlo::Values& results,
           const std::vector<std::string>& donations)
    : source{builder.text(results), builder.function({}).arguments.size()} {
  for (int64_t i = 0; i < std::ssize(donations); ++i) {
    if (!donations[i].empty()) donated.push_back(i);
  }
}

Program::Program(const Cut& cut, const Lowered& lowered)
    : name(std::make_shared<std::string>(describe(cut))),
      outputs(lowered.outputs),
      packing(lowered.translation.packing()),
      step_faults(lowered.step_faults) {
  for (hlo::Value input : lowered.inputs) spare_bytes += input.type().bytes();
  for (hlo::Value value : lowered.values) spare_bytes += value.type().bytes() / 16;
  for (uint32_t index : outputs) output_bytes.push_back(lowered.values[index].type().bytes());
  if (!lowered.translation.faults().empty()) {
    faults = std::make_shared<std::vector<Error>>(lowered.translation.faults());
  }
}

bool Program::serves(const Cut& cut) const {
  return outputs == cut.outputs || (cut.backward_end > 0 && !cut.peers && can_serve(*this, cut));
}

std::shared_ptr<Program> Variants::find(const Cut& cut) const {
  for (const auto& program : programs_) {
    if (program->outputs == cut.outputs) return program;
  }
  for (const auto& program : programs_) {
    if (program->serves(cut)) return program;
  }
  return nullptr;
}

void Variants::insert(std::shared_ptr<Program> program) {
  std::erase_if(programs_, [&](const auto& other) { return other->outputs == program->outputs; });
  if (programs_.size() == policy::kProgramVariants) programs_.pop_back();
  programs_.insert(programs_.begin(), std::move(program));
}

std::shared_ptr<Program> ProgramCache::find(const Cut& cut) {
  for (Memo<Variants>* memo : {&exact_, &padded_}) {
    const Variants* variants = memo->find(cut.digests.back());
    if (auto program = variants == nullptr ? nullptr : variants->find(cut)) return program;
  }
  return nullptr;
}

void ProgramCache::insert(const Digest& digest, std::shared_ptr<Program> program) {
  (program->fit ? padded_ : exact_)[digest].insert(std::move(program));
}

}  // namespace torch_tpu::graph
