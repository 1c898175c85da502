// Most of PyTorch's sparse kernels only call other ops, and so serve this device as they are.
#include "device/dispatch/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/_embedding_bag_dense_backward.h>
#include <ATen/ops/embedding_sparse_backward.h>
#include <c10/core/DeviceGuard.h>

#include <set>
#include <sstream>

#include "device/bridge.h"
#include "device/sparse/entries.h"

namespace at::native {
// Exported, but declared in a header that torch does not install.
using flatten_indices_fn = Tensor (*)(const Tensor&, IntArrayRef);
DECLARE_DISPATCH(flatten_indices_fn, flatten_indices_stub)
}  // namespace at::native

namespace torch_tpu::device {
namespace sparse {
namespace {

using Key = c10::DispatchKey;

// The ops for which native_functions.yaml names one function for the CPU and for CUDA, less the
// overloads that the other files here serve. Any other would follow a data pointer.
constexpr const char* kConversions =
    "_to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc";
constexpr const char* kShared =
    "abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv expm1 "
    "floor frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign "
    "signbit sin sinh sqrt tan tanh trunc threshold_backward view_as_complex view_as_real "
    "add sub mul div floor_divide pow mm mv any sum norm native_norm "
    "cat narrow_copy permute select select_copy unsqueeze _sparse_broadcast_to sparse_mask "
    "clone copy copy_sparse_to_sparse empty empty_like fill normal zero zeros _to_dense "
    "resize resize_as_sparse sparse_resize sparse_resize_and_clear "
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors "
    "_coalesced is_coalesced _nnz _dimI _dimV dense_dim sparse_dim _indices _values indices values "
    "ccol_indices col_indices crow_indices row_indices";

class Borrowed final : public c10::OperatorKernel {
 public:
  explicit Borrowed(Key key) : key_(key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    // A new sparse tensor is made on the current device.
    c10::OptionalDeviceGuard guard;
    for (c10::IValue argument : torch::jit::last(*stack, op.schema().arguments().size())) {
      if (argument.isTensorList() && !argument.toListRef().empty())
        argument = c10::IValue(argument.toListRef()[0]);
      if (argument.isDevice() && argument.toDevice().is_privateuseone()) {
        guard.reset_device(argument.toDevice());
      } else if (argument.isTensor() && !guard.current_device() && argument.toTensor().defined() &&
                 on_device(argument.toTensor())) {
        guard.reset_device(argument.toTensor().device());
      }
    }
    op.callBoxedForDispatchKey(key_, *stack);
  }

 private:
  Key key_;
};

// Every overload of `names`, in place or not, that the CPU has and the device lacks.
void borrow(torch::Library& library, Key ours, Key theirs, const std::string& names) {
  std::istringstream words(names);
  const std::set<std::string> stems{std::istream_iterator<std::string>(words), {}};
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    std::string stem = name.name.substr(std::string_view("aten::").size());
    if (stem.ends_with('_')) stem.pop_back();
    if (!stems.contains(stem)) continue;
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && op->hasKernelForDispatchKey(theirs) && !op->hasKernelForDispatchKey(ours)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Borrowed>(theirs)));
    }
  }
}

Tensor flatten_indices(const Tensor& indices, at::IntArrayRef sizes) {
  Tensor flat = indices[0].to(at::kLong);
  for (int64_t axis = 1; axis < indices.size(0); ++axis)
    flat = flat.mul(sizes[axis]).add(indices[axis]);
  return flat;
}

Tensor embedding_bag_backward(const Tensor& grad, const Tensor& ids, const Tensor& /*offsets*/,
                              const Tensor& bags, const Tensor& sizes, const Tensor& winners,
                              int64_t rows, bool scale_by_frequency, int64_t mode, bool is_sparse,
                              const Maybe& factors, int64_t padding_row) {
  if (!is_sparse) {
    return at::_embedding_bag_dense_backward(grad, ids, bags, sizes, winners, rows,
                                             scale_by_frequency, mode, factors, padding_row);
  }
  const Tensor shares =
      call_own("torch_tpu::embedding_bag_shares", {grad, bags, sizes, mode, factors})[0].toTensor();
  return at::embedding_sparse_backward(shares, ids, rows, padding_row, scale_by_frequency);
}

}  // namespace
}  // namespace sparse

void register_sparse_kernels(torch::Library& aten, torch::Library& own) {
  using sparse::Key;
  const sparse::Libraries libraries{
      aten, library(torch::Library::IMPL, "aten", Key::SparsePrivateUse1),
      library(torch::Library::IMPL, "aten", Key::SparseCsrPrivateUse1), own};
  sparse::register_arithmetic(libraries);
  sparse::register_products(libraries);
  sparse::register_reductions(libraries);
  sparse::register_selections(libraries);
  const std::string names = std::string(sparse::kConversions) + ' ' + sparse::kShared;
  sparse::borrow(aten, Key::PrivateUse1, Key::CPU, sparse::kConversions);
  sparse::borrow(libraries.coo, Key::SparsePrivateUse1, Key::SparseCPU, names);
  sparse::borrow(libraries.compressed, Key::SparseCsrPrivateUse1, Key::SparseCsrCPU, names);
  library(torch::Library::IMPL, "c10d", Key::SparsePrivateUse1)
      .impl("allreduce_", torch::CppFunction::makeFromBoxedFunctor(
                              std::make_unique<sparse::Borrowed>(Key::PrivateUse1)));
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(&sparse::flatten_indices);

  own.def(
      "embedding_bag_shares(Tensor grad, Tensor bags, Tensor sizes, int mode, Tensor? factors) -> "
      "Tensor");
  aten.impl("_embedding_bag_backward", TORCH_FN(sparse::embedding_bag_backward));
}

}  // namespace torch_tpu::device
