// The CTC loss. Its lengths enter the program as tensors, so that a new batch compiles nothing.
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <numeric>

#include "device/dispatch/registration.h"
#include "device/kernels/composing.h"

namespace torch_tpu::device {
namespace {

std::vector<int64_t> on_host(at::IntArrayRef lengths) { return lengths.vec(); }

std::vector<int64_t> on_host(const Tensor& lengths) {
  TORCH_CHECK(at::isIntegralType(lengths.scalar_type(), false), "lengths must be integral");
  const Tensor host = lengths.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

void check_lengths(const char* name, const std::vector<int64_t>& lengths, int64_t batch,
                   int64_t most) {
  TORCH_CHECK(std::ssize(lengths) == batch, name, " must be of size batch_size");
  for (const int64_t length : lengths) {
    TORCH_CHECK(length >= 0 && length <= most, "Expected ", name, " to have values from 0 to ",
                most, ", but got value ", length);
  }
}

// The arguments that both lowerings begin with. The labels are padded to [sample, label].
torch::jit::Stack lattice(const Tensor& log_probs, const Tensor& targets,
                          const std::vector<int64_t>& frames, const std::vector<int64_t>& lengths,
                          int64_t blank) {
  TORCH_CHECK(log_probs.dim() == 3 && log_probs.numel() > 0,
              "log_probs must be a 3-dimensional tensor that is not empty");
  TORCH_CHECK(targets.dim() == 1 || targets.dim() == 2, "targets must have 1 or 2 dimensions");
  TORCH_CHECK(targets.scalar_type() == at::kLong || targets.scalar_type() == at::kInt,
              "targets must be of type Long or Int");
  TORCH_CHECK(blank >= 0 && blank < log_probs.size(2), "blank must be in label range");
  const int64_t batch = log_probs.size(1);
  check_lengths("input_lengths", frames, batch, log_probs.size(0));
  check_lengths("target_lengths", lengths, batch, targets.size(-1));
  const auto upload = [&](at::IntArrayRef values) {
    return at::tensor(values, at::kInt).to(log_probs.device());
  };
  Tensor labels = targets.to(log_probs.device());
  const Tensor counts = upload(lengths);
  if (targets.dim() == 2) {
    TORCH_CHECK(targets.size(0) == batch, "targets must have a row for each sample");
  } else {
    TORCH_CHECK(std::reduce(lengths.begin(), lengths.end()) == targets.size(0),
                "concatenated targets must be as long as the sum of target_lengths");
    const Tensor starts = counts.cumsum(0, at::kInt).sub(counts).unsqueeze(1);
    const Tensor places = starts.add(at::arange(std::ranges::max(lengths), counts.options()));
    labels = labels.index_select(0, places.clamp_max(targets.size(0) - 1).flatten())
                 .view(places.sizes());
  }
  return {log_probs, labels, upload(frames), counts, blank};
}

template <typename Lengths>
std::tuple<Tensor, Tensor> ctc(const Tensor& log_probs, const Tensor& targets, Lengths frames,
                               Lengths lengths, int64_t blank, bool /*zero_infinity*/) {
  const auto results = call_own(
      "torch_tpu::ctc", lattice(log_probs, targets, on_host(frames), on_host(lengths), blank));
  return {results[0].toTensor(), results[1].toTensor()};
}

template <typename Lengths>
Tensor ctc_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                    Lengths frames, Lengths lengths, const Tensor& loss, const Tensor& reached,
                    int64_t blank, bool zero_infinity) {
  auto arguments = lattice(log_probs, targets, on_host(frames), on_host(lengths), blank);
  arguments.insert(arguments.end(), {grad, loss, reached, zero_infinity});
  return call_own("torch_tpu::ctc_backward", std::move(arguments))[0].toTensor();
}

}  // namespace

void register_ctc_kernels(torch::Library& aten, torch::Library& own) {
  const std::string shared =
      "(Tensor log_probs, Tensor labels, Tensor frames, Tensor lengths, int blank";
  own.def(("ctc" + shared + ") -> (Tensor, Tensor)").c_str());
  own.def(("ctc_backward" + shared +
           ", Tensor grad, Tensor loss, Tensor reached, bool zero_infinity) -> Tensor")
              .c_str());
  aten.impl("_ctc_loss", TORCH_FN(ctc<at::IntArrayRef>));
  aten.impl("_ctc_loss.Tensor", TORCH_FN(ctc<const Tensor&>));
  aten.impl("_ctc_loss_backward", TORCH_FN(ctc_backward<at::IntArrayRef>));
  aten.impl("_ctc_loss_backward.Tensor", TORCH_FN(ctc_backward<const Tensor&>));
}

}  // namespace torch_tpu::device
