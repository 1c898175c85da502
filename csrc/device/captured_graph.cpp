#include "device/captured_graph.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/strides.h>

#include <unordered_map>

#include "device/autograd.h"
#include "device/generator.h"
#include "device/memory.h"
#include "execution/recorder.h"
#include "ops/composition.h"
#include "runtime/runtime.h"

namespace torch_tpu::device {
namespace {

bool takes_whole_storage(const at::Tensor& input, bool asked) {
  return asked || !input.is_non_overlapping_and_dense();
}

at::Tensor tensor_on(c10::Storage storage, const Layout& layout, int64_t offset) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::scalarTypeToTypeMeta(layout.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, offset);
  return tensor;
}

c10::Storage storage_for(c10::DeviceIndex device, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, reserve(device, bytes), &allocator(), true};
}

Layout contiguous_layout(const hlo::Type& type) {
  return {type.dims, c10::contiguous_strides(type.dims), to_scalar_type(type.dtype)};
}

std::shared_ptr<const ops::Operation> completed(ops::Operation operation) {
  operation.complete(runtime::Runtime::get().target());
  return std::make_shared<ops::Operation>(std::move(operation));
}

}  // namespace

CapturedGraph::Extent::Extent(hlo::Type stored) : type(std::move(stored)) {
  const c10::DimVector dense = c10::contiguous_strides(type.dims);
  strides.assign(dense.begin(), dense.end());
}

CapturedGraph::Extent::Extent(const at::Tensor& tensor, bool whole)
    : Extent(whole
                 ? hlo::Type{to_dtype(tensor.scalar_type()),
                             {static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())}}
                 : view_of(tensor).stored_type()) {
  whole_storage = whole;
}

trace::View CapturedGraph::Extent::of(trace::Storage& storage, int64_t offset) const {
  return {&storage, type.dtype, type.dims, strides, whole_storage ? 0 : offset};
}

Digest CapturedGraph::signature(const Tensors& inputs, bool whole_storages, bool taped) {
  // A backward pass then finds the precision under the autograd node that is being made.
  const c10::AutoGradMode taping(taped);
  Digest key;
  key.add(static_cast<uint64_t>(scoped_precision().value_or(global_precision())) << 8 |
          static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()));
  for (const at::Tensor& input : inputs) {
    key.add(static_cast<uint64_t>(input.scalar_type()) << 8 | (input.is_conj() ? 4U : 0) |
            (input.is_neg() ? 2U : 0) | (on_device(input) ? 1U : 0));
    key.add({input.sizes().data(), input.sizes().size()});
    for (int64_t stride : input.strides()) key.add(stride);
    if (on_device(input) && takes_whole_storage(input, whole_storages)) {
      key.add(input.storage_offset()).add(input.storage().nbytes());
    }
  }
  return key;
}

void CapturedGraph::add_arguments(Call& call, const Tensors& inputs) const {
  std::vector<trace::Scalar> supplied;
  auto extent = operands_.begin();
  for (const at::Tensor& input : inputs) {
    if (!on_device(input)) {
      supplied.push_back({host_number(input)});
      continue;
    }
    TORCH_CHECK(input.device().index() == device_,
                "Expected all tensors to be on tpu:", int{device_}, ", but found one on ",
                input.device());
    call.operands.push_back(extent++->of(storage_of(input.storage()), input.storage_offset()));
    call.operands.back().parameter = call.origin.taped && is_parameter(input);
  }
  for (const auto& constant : captured_.constants) call.operands.push_back(extent++->of(*constant));
  for (uint32_t i = 0; i < captured_.draws; ++i) {
    for (const trace::Scalar& word : draw_key(std::nullopt, device_)) supplied.push_back(word);
  }
  call.scalars.reserve(call.scalars.size() + captured_.scalars.size());
  for (const trace::Scalar& scalar : captured_.scalars) {
    call.scalars.push_back(scalar.source == 0 ? scalar : supplied[scalar.source - 1]);
  }
}

Tensors CapturedGraph::record(const std::shared_ptr<const ops::Operation>& operation,
                              const Call& call, const Tensors& inputs) const {
  std::vector<c10::Storage> storages;
  std::vector<trace::View> results;
  storages.reserve(storages_.size());
  results.reserve(storages_.size() + written_.size());
  for (const Extent& extent : storages_) {
    storages.push_back(storage_for(device_, extent.type.bytes()));
    results.push_back(extent.of(storage_of(storages.back())));
  }
  for (size_t index : written_) results.push_back(view_of(inputs[index]));
  execution::record(operation, call.operands, call.scalars, results, call.origin);

  Tensors outputs;
  outputs.reserve(outputs_.size());
  std::vector<const at::Tensor*> last_on(storages.size());
  for (const Output& output : outputs_) {
    if (output.is_base) {
      outputs.push_back(inputs[output.base]);
      continue;
    }
    const at::Tensor* input = output.base < inputs.size() ? &inputs[output.base] : nullptr;
    outputs.push_back(
        input != nullptr
            ? tensor_on(input->storage(), output.layout, input->storage_offset() + output.offset)
            : tensor_on(storages[output.base - inputs.size()], output.layout, output.offset));
    // Autograd notices a write to a saved tensor by the version that its aliases share.
    const at::Tensor* alias =
        input != nullptr ? input
                         : std::exchange(last_on[output.base - inputs.size()], &outputs.back());
    if (alias != nullptr && !alias->is_inference() && !outputs.back().is_inference()) {
      outputs.back().unsafeGetTensorImpl()->set_version_counter(
          alias->unsafeGetTensorImpl()->version_counter());
    }
    if (output.conjugate) outputs.back()._set_conj(true);
    if (output.negative) outputs.back()._set_neg(true);
  }
  return outputs;
}

Tensors CapturedGraph::operator()(const Tensors& inputs, bool taped) const {
  Call call{.origin = current_origin()};
  call.origin.taped = taped;
  call.origin.recomputed = taped && call.origin.in_backward();
  add_arguments(call, inputs);
  return record(captured_.operation, call, inputs);
}

Tensors CapturedGraph::branch(const at::Tensor& flag, const CapturedGraph& if_true,
                              const CapturedGraph& if_false, const Tensors& inputs) {
  Call call{.operands = {view_of(flag)}, .origin = current_origin()};
  if (if_true.writes_inputs() || if_false.writes_inputs())
    trace::Capture::forbid("has a branch that writes to its operands");
  if_true.add_arguments(call, inputs);
  if_false.add_arguments(call, inputs);
  return if_true.record(
      completed(ops::branch(if_true.captured_.operation, if_false.captured_.operation)), call,
      inputs);
}

Tensors CapturedGraph::loop(const CapturedGraph& condition, const CapturedGraph& body,
                            const Tensors& inputs) {
  Call call{.origin = current_origin()};
  for (const CapturedGraph* part : {&condition, &body}) {
    if (part->writes_inputs() || part->captured_.draws > 0) {
      trace::Capture::forbid("has a loop that draws random numbers, or writes to its operands");
    }
    part->add_arguments(call, inputs);
  }
  return body.record(completed(ops::loop(condition.captured_.operation, body.captured_.operation)),
                     call, inputs);
}

Tensors CapturedGraph::constants() const {
  Tensors tensors;
  auto extent = operands_.end() - std::ssize(captured_.constants);
  for (const auto& constant : captured_.constants) {
    tensors.push_back(contiguous_layout(extent->type).allocate(device_));
    execution::copy(view_of(tensors.back()), extent++->of(*constant), {});
  }
  return tensors;
}

Capturing::Capturing(c10::DeviceIndex device, std::string name, const Tensors& inputs,
                     bool whole_storages)
    : capture_(device, std::move(name)) {
  captured_graph_->device_ = device;
  capture_.backward = current_origin().in_backward();
  for (const at::Tensor& input : inputs) {
    if (!on_device(input)) {
      placeholders_.push_back(Layout(input).allocate(device));
      capture_.add_number(storage_of(placeholders_.back().storage()),
                          to_dtype(input.scalar_type()));
      continue;
    }
    const CapturedGraph::Extent& extent =
        captured_graph_->operands_.emplace_back(input, takes_whole_storage(input, whole_storages));
    tensor_inputs_.push_back(placeholders_.size());
    const at::Tensor& placeholder = placeholders_.emplace_back(
        tensor_on(storage_for(device, extent.type.bytes()), Layout(input),
                  extent.whole_storage ? input.storage_offset() : 0));
    placeholder._set_conj(input.is_conj());
    placeholder._set_neg(input.is_neg());
    capture_.add_input(storage_of(placeholder.storage()), extent.type);
  }
}

std::shared_ptr<CapturedGraph> Capturing::finish(const Tensors& outputs) {
  CapturedGraph& made = *captured_graph_;
  std::unordered_map<const trace::Storage*, size_t> bases;
  for (size_t i = 0; i < tensor_inputs_.size(); ++i) {
    const trace::Storage& storage = storage_of(placeholders_[tensor_inputs_[i]].storage());
    bases[&storage] = tensor_inputs_[i];
    if (capture_.wrote(storage, i)) made.written_.push_back(tensor_inputs_[i]);
  }

  std::vector<trace::Storage*> storages;
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK(on_device(output), "expected a result on the tpu device, but got one on ",
                output.device());
    const trace::View view = view_of(output);
    const auto [entry, is_new] =
        bases.try_emplace(view.storage, placeholders_.size() + storages.size());
    if (is_new) {
      storages.push_back(view.storage);
      made.storages_.emplace_back(output, !view.whole());
    }
    const at::Tensor* input =
        entry->second < placeholders_.size() ? &placeholders_[entry->second] : nullptr;
    made.outputs_.push_back(
        {.base = entry->second,
         .is_base = input != nullptr && output.is_same(*input),
         .layout = Layout(output),
         .offset = view.offset - (input == nullptr ? 0 : input->storage_offset()),
         .conjugate = view.conjugate,
         .negative = view.negative});
  }
  // A node needs a result, even if it only has checks to make.
  trace::Storage unused(made.device_, 1);
  if (storages.empty() && made.written_.empty()) {
    storages.push_back(&unused);
    made.storages_.emplace_back(hlo::Type{hlo::DType::Bool, {}});
  }

  std::vector<trace::View> results;
  for (size_t i = 0; i < storages.size(); ++i)
    results.push_back(made.storages_[i].of(*storages[i]));
  for (size_t index : made.written_) results.push_back(view_of(placeholders_[index]));
  made.captured_ = capture_.finish(results);
  const std::vector<hlo::Type>& types = made.captured_.operation->operands;
  while (made.operands_.size() < types.size())
    made.operands_.emplace_back(types[made.operands_.size()]);
  return std::move(captured_graph_);
}

Tensors record_plainly(const std::shared_ptr<const ops::Operation>& operation,
                       c10::DeviceIndex device, const Tensors& inputs) {
  TORCH_CHECK(inputs.size() == operation->operands.size(), operation->name, " takes ",
              operation->operands.size(), " tensors, but got ", inputs.size());
  trace::Origin origin = current_origin();
  std::vector<trace::View> operands;
  for (const at::Tensor& input : inputs) {
    const hlo::Type& type = operation->operands[operands.size()];
    TORCH_CHECK(input.device() == c10::Device(kDeviceType, device) &&
                    type == (hlo::Type{to_dtype(input.scalar_type()), input.sizes().vec()}),
                operation->name, ": expected ", str(type.dtype, type.dims), " on tpu:", int{device},
                ", but got ", input.scalar_type(), input.sizes(), " on ", input.device());
    operands.push_back(operand_view(input, origin));
  }
  Tensors outputs;
  for (const hlo::Type& type : operation->results)
    outputs.push_back(contiguous_layout(type).allocate(device));
  std::vector<trace::View> results;
  for (const at::Tensor& output : outputs) results.push_back(view_of(output));
  if (!results.empty()) execution::record(operation, operands, {}, results, origin);
  return outputs;
}

}  // namespace torch_tpu::device
