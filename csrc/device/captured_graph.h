// Many ops that were recorded once, on placeholders, and are afterwards called as one.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/bridge.h"
#include "trace/capture.h"

namespace torch_tpu::device {

using Tensors = std::vector<at::Tensor>;

/// An input is a tensor on the device, or a number as a CPU tensor with no axes.
class CapturedGraph {
 public:
  /// Stands for all that a captured graph depends on of its inputs and of PyTorch's settings.
  /// `whole_storages` is for ops that reach beyond their tensors, as as_strided does.
  static Digest signature(const Tensors& inputs, bool whole_storages, bool taped);

  /// `taped` says that autograd will ask for a gradient, although it is not looking now.
  Tensors operator()(const Tensors& inputs, bool taped) const;

  /// Both must return new tensors of the same layouts, and write to no input.
  static Tensors branch(const at::Tensor& flag, const CapturedGraph& if_true,
                        const CapturedGraph& if_false, const Tensors& inputs);
  /// `body` returns new tensors of the layouts of the first inputs.
  static Tensors loop(const CapturedGraph& condition, const CapturedGraph& body,
                      const Tensors& inputs);

  const trace::CapturedOperation& captured() const { return captured_; }
  bool writes_inputs() const { return !written_.empty(); }
  Tensors constants() const;

 private:
  friend class Capturing;

  /// A tensor's elements in the order of its storage, or else all of the storage.
  struct Extent {
    Extent(const at::Tensor& tensor, bool whole_storage);
    explicit Extent(hlo::Type type);
    trace::View of(trace::Storage& storage, int64_t offset = 0) const;

    hlo::Type type;
    hlo::Dims strides;
    bool whole_storage = false;
  };
  struct Output {
    size_t base;  // among the inputs, and then the new storages
    bool is_base = false;
    Layout layout;
    int64_t offset = 0;
    bool conjugate = false, negative = false;
  };
  struct Call {
    std::vector<trace::View> operands;
    std::vector<trace::Scalar> scalars;
    trace::Origin origin;
  };

  void add_arguments(Call& call, const Tensors& inputs) const;
  Tensors record(const std::shared_ptr<const ops::Operation>& operation, const Call& call,
                 const Tensors& inputs) const;

  c10::DeviceIndex device_ = 0;
  trace::CapturedOperation captured_;
  std::vector<Extent> operands_, storages_;
  std::vector<size_t> written_;
  std::vector<Output> outputs_;
};

/// While it lives, this thread's ops go into a captured graph.
class Capturing {
 public:
  Capturing(c10::DeviceIndex device, std::string name, const Tensors& inputs, bool whole_storages);

  /// One on the device for each input.
  const Tensors& placeholders() const { return placeholders_; }
  trace::Capture& capture() { return capture_; }
  std::shared_ptr<CapturedGraph> finish(const Tensors& outputs);

 private:
  trace::Capture capture_;
  std::shared_ptr<CapturedGraph> captured_graph_ = std::make_shared<CapturedGraph>();
  Tensors placeholders_;
  std::vector<size_t> tensor_inputs_;
};

/// Records an operation with no scalars, whose results are new contiguous tensors.
Tensors record_plainly(const std::shared_ptr<const ops::Operation>& operation,
                       c10::DeviceIndex device, const Tensors& inputs);

}  // namespace torch_tpu::device
