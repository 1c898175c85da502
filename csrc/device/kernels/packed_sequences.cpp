// Padding, packing and unpacking sequences as one gather. PyTorch's own composition copies a slice
// for each length that occurs, which is another program for each batch. Here it runs on the CPU, on
// the rows' numbers, and so also finds any mistake.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/pad_sequence_native.h>
#include <torch/library.h>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

bool gathers_rows(const Tensor& rows, int64_t leading_axes, const Tensor& sizes) {
  return rows.dim() >= leading_axes && sizes.is_cpu() && !at::isTensorSubclassLike(rows) &&
         rows.numel() > 0;
}

Tensor rows_at(const Tensor& rows, const Tensor& numbers) {
  return rows.index_select(0, numbers.flatten().to(rows.device(), at::kInt));
}

// The number after that of the last row stands for padding.
Tensor rows_or_padding(std::vector<Tensor> pieces, const at::Scalar& padding,
                       const Tensor& numbers) {
  std::vector<int64_t> one_row = pieces[0].sizes().vec();
  one_row[0] = 1;
  pieces.push_back(pieces[0].new_full(one_row, padding));
  return rows_at(at::cat(pieces), numbers).unflatten(0, numbers.sizes());
}

std::tuple<Tensor, Tensor> pack_padded(const Tensor& input, const Tensor& lengths,
                                       bool batch_first) {
  if (!gathers_rows(input, 2, lengths))
    return at::native::_pack_padded_sequence(input, lengths, batch_first);
  const Tensor numbers = at::arange(input.size(0) * input.size(1), at::kLong);
  const auto [packed, batch_sizes] = at::native::_pack_padded_sequence(
      numbers.view(input.sizes().slice(0, 2)), lengths, batch_first);
  return {rows_at(input.flatten(0, 1), packed), batch_sizes};
}

std::tuple<Tensor, Tensor> pad_packed(const Tensor& data, const Tensor& batch_sizes,
                                      bool batch_first, const at::Scalar& padding,
                                      int64_t total_length) {
  if (!gathers_rows(data, 1, batch_sizes))
    return at::native::_pad_packed_sequence(data, batch_sizes, batch_first, padding, total_length);
  const auto [numbers, lengths] = at::native::_pad_packed_sequence(
      at::arange(data.size(0), at::kLong), batch_sizes, false, data.size(0), total_length);
  const Tensor padded = rows_or_padding({data}, padding, numbers);
  return {batch_first ? padded.transpose(0, 1) : padded, lengths};
}

Tensor pad_sequence(at::TensorList sequences, bool batch_first, double padding,
                    std::string_view side) {
  const auto is_alike = [&](const Tensor& each) {
    const Tensor& first = sequences[0];
    return each.dim() > 0 && each.numel() > 0 && !at::isTensorSubclassLike(each) &&
           each.options().type_equal(first.options()) && each.device() == first.device() &&
           each.sizes().slice(1) == first.sizes().slice(1);
  };
  if (!std::ranges::all_of(sequences, is_alike))
    return at::native::pad_sequence(sequences, batch_first, padding, side);
  std::vector<Tensor> numbers;
  int64_t rows = 0;
  for (const Tensor& each : sequences) {
    numbers.push_back(at::arange(rows, rows + each.size(0), at::kLong));
    rows += each.size(0);
  }
  return rows_or_padding(
      sequences.vec(), padding,
      at::native::pad_sequence(numbers, batch_first, static_cast<double>(rows), side));
}

}  // namespace

void register_packed_sequences(torch::Library& aten, torch::Library& autograd) {
  for (torch::Library* each : {&aten, &autograd}) {
    each->impl("_pack_padded_sequence", TORCH_FN(pack_padded));
    each->impl("pad_sequence", TORCH_FN(pad_sequence));
    each->impl("_pad_packed_sequence", TORCH_FN(pad_packed));
  }
}

}  // namespace torch_tpu::device
