// torch.lstm, gru, rnn_tanh and rnn_relu as one loop a layer. PyTorch's own composition records
// each time step apart, which makes the program, and its compile, as long as the sequence.
#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <span>

#include "device/dispatch/registration.h"
#include "device/kernels/recurrence.h"

namespace torch_tpu::device {
namespace {

using at::Tensor;

// The arguments of any of the eight overloads.
struct Network {
  Network(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments)
      : cell(schema.name().substr(std::string_view("aten::").size())),
        packed(schema.overload_name() == "data"),
        input(arguments[0].toTensor()) {
    if (packed) batch_sizes = arguments[1].toTensor();
    const auto rest = arguments.subspan(packed ? 2 : 1);
    state = rest[0].isTensor() ? Tensors{rest[0].toTensor()} : rest[0].toTensorVector();
    parameters = rest[1].toTensorVector();
    has_biases = rest[2].toBool();
    layers = rest[3].toInt();
    dropout = rest[4].toDouble();
    train = rest[5].toBool();
    directions = rest[6].toBool() ? 2 : 1;
    batch_first = !packed && rest[7].toBool();
    projects = state.size() == 2 && state[0].dim() == 3 && state[1].dim() == 3 &&
               state[0].size(2) != state[1].size(2);
  }

  int64_t parameters_each() const { return (has_biases ? 4 : 2) + (projects ? 1 : 0); }

  std::string cell;
  bool packed;
  Tensor input, batch_sizes;
  Tensors state, parameters;
  int64_t layers, directions;
  double dropout;
  bool has_biases, train, batch_first, projects;
};

// Anything else, mistakes included, goes to PyTorch's composition.
bool fuses(const Network& net) {
  const auto ordinary = [&](const Tensor& tensor) {
    return tensor.device() == net.input.device() &&
           tensor.scalar_type() == net.input.scalar_type() && !at::isTensorSubclassLike(tensor) &&
           !tensor._fw_grad(0).defined() && tensor.numel() > 0;
  };
  const int64_t cells = net.layers * net.directions;
  if (!at::globalContext().userEnabledCuDNN() || net.input.dim() != (net.packed ? 2 : 3) ||
      !net.input.is_floating_point() || !ordinary(net.input) || cells <= 0 ||
      !std::ranges::all_of(net.state, ordinary) || !std::ranges::all_of(net.parameters, ordinary) ||
      net.state.size() != (net.cell == "lstm" ? 2 : 1) ||
      std::ssize(net.parameters) != cells * net.parameters_each()) {
    return false;
  }
  int64_t batch = net.input.size(net.batch_first ? 0 : 1);
  if (net.packed) {
    const Tensor& sizes = net.batch_sizes;
    if (!sizes.is_cpu() || sizes.scalar_type() != at::kLong || sizes.dim() != 1 ||
        sizes.sum().item<int64_t>() != net.input.size(0) || sizes.diff().gt(0).any().item<bool>()) {
      return false;
    }
    batch = sizes[0].item<int64_t>();
  }
  return std::ranges::all_of(net.state, [&](const Tensor& each) {
    return each.dim() == 3 && each.size(0) == cells && each.size(1) == batch;
  });
}

// Between packed rows and [time, batch, feature].
class Packing {
 public:
  Packing(const Tensor& batch_sizes, at::Device device) {
    const auto batch = batch_sizes[0].item<int64_t>();
    const Tensor present = batch_sizes.new_ones({batch}).cumsum(0).le(batch_sizes.unsqueeze(1));
    places_ = present.flatten().nonzero().squeeze(1).to(device, at::kInt);
    active = present.unsqueeze(2).to(device);
  }

  Tensor unpack(const Tensor& rows) const {
    return rows.new_zeros({active.numel(), rows.size(1)})
        .index_add(0, places_, rows)
        .view({active.size(0), active.size(1), -1});
  }
  Tensor pack(const Tensor& series) const { return series.flatten(0, 1).index_select(0, places_); }

  Tensor active;

 private:
  Tensor places_;
};

Tensors run(const Network& net) {
  std::optional<Packing> packing;
  if (net.packed) packing.emplace(net.batch_sizes, net.input.device());
  Tensor x = net.batch_first ? net.input.transpose(0, 1).contiguous() : net.input;
  if (packing) x = packing->unpack(x);
  std::vector<Tensors> last(net.state.size());
  for (int64_t layer = 0; layer < net.layers; ++layer) {
    if (layer > 0) x = at::dropout(x, net.dropout, net.train);
    Tensors outputs;
    for (int64_t i = layer * net.directions; i < (layer + 1) * net.directions; ++i) {
      const auto own =
          at::TensorList(net.parameters).slice(i * net.parameters_each(), net.parameters_each());
      Recurrence each{.cell = net.cell, .reversed = i % net.directions == 1};
      // A GRU's reset gate multiplies the hidden bias, so that cannot join the input's.
      Tensor bias;
      if (net.has_biases) bias = net.cell == "gru" ? own[2] : own[2].add(own[3]);
      each.inputs = at::linear(x, own[0], bias);
      each.weight = own[1];
      each.hidden = net.state[0][i];
      if (net.state.size() == 2) each.memory = net.state[1][i];
      if (net.projects) each.extra = own.back();
      if (net.has_biases && net.cell == "gru") each.extra = own[3];
      if (packing) each.active = packing->active;
      const Tensors out = each.run();
      outputs.push_back(out.back());
      for (size_t k = 0; k < last.size(); ++k) last[k].push_back(out[k]);
    }
    x = at::cat(outputs, 2);
  }
  if (packing) x = packing->pack(x);
  Tensors results{net.batch_first ? x.transpose(0, 1) : x};
  for (const Tensors& each : last) results.push_back(at::stack(each));
  return results;
}

void recurrent_layers(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Network net(op.schema(), std::span(*stack).last(count));
  if (!fuses(net)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }
  stack->resize(stack->size() - count);
  for (Tensor& result : run(net)) stack->emplace_back(std::move(result));
}

}  // namespace

void register_recurrent_layers(torch::Library& aten, torch::Library& autograd,
                               torch::Library& own) {
  define_recurrences(own);
  register_recurrent_cells(autograd);
  for (const std::string cell : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) {
    for (const std::string& name : {cell + ".input", cell + ".data"}) {
      for (torch::Library* each : {&aten, &autograd}) {
        each->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&recurrent_layers>());
      }
    }
  }
}

}  // namespace torch_tpu::device
