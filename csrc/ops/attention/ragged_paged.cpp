// Paged attention by JAX's kernel. torch_tpu_kernels/ragged_paged.py is the other side of the call.
#include <bit>
#include <charconv>

#include "base/policy.h"
#include "ops/attention/paged.h"
#include "ops/kernels.h"

namespace torch_tpu::ops {
namespace {

constexpr int64_t kLanes = 128, kSublanes = 8;

std::string exactly(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

// A prompt of two blocks of queries, a sequence with none, and two that decode, with rows to spare.
Value try_ragged_paged(Op& op) {
  constexpr int64_t kPages = 160, kPage = 16, kWindow = 100;
  Builder& builder = op.builder();
  const Value order = remainder(iota(builder, {DType::I32, {kPages}}, 0) * 7, kPages);
  PagedAttention attention{
      .precision = Precision::Default,
      .query = trial_input(builder, {48, 8, kLanes}, 1),
      .pages = trial_input(builder, {kPages, kPage, 4, kLanes}, 2),
      .query_counts = table(builder, DType::I32, std::vector{40.0, 0.0, 1.0, 1.0}),
      .key_counts = table(builder, DType::I32, std::vector{150.0, 0.0, 600.0, 1.0}),
      .table = reshape(order, {4, kPages / 4}),
      .scale = 0.25};
  Values actual, expected;
  for (const auto window : {std::optional<int64_t>(), std::optional(kWindow)}) {
    attention.window = window;
    actual.push_back(paged_attention_by_kernel(attention));
    expected.push_back(paged_attention_in_blocks(op.target(), attention));
  }
  return all_close(actual, expected);
}
TORCH_TPU_AT_LOAD = kernel_trials().emplace(kRaggedPaged, try_ragged_paged).second;

}  // namespace

std::string ragged_paged_obstacle(const PagedAttention& attention) {
  const Value pages = attention.pages;
  if (pages.size(3) % kLanes != 0) return str("its heads have a multiple of ", kLanes, " features");
  const int64_t bytes = pages.size(2) * byte_size(pages.dtype());
  const int64_t words = bytes / 4;
  if (bytes % 4 != 0 || (words % kSublanes != 0 && !std::has_single_bit<uint64_t>(words)))
    return "its keys and values for one feature fill 1, 2, 4 or a multiple of 8 words";
  if (attention.table.numel() > policy::kMostPageTableEntries)
    return str("its page table has at most ", policy::kMostPageTableEntries, " entries");
  const DType dtype = pages.dtype();
  if (byte_size(dtype) == 1 && dtype != DType::I8 && dtype != DType::F8E4M3FN &&
      dtype != DType::F8E5M2)
    return kernel_dtype_obstacle(dtype);
  return kernel_dtype_obstacle(attention.query.dtype());
}

Value paged_attention_by_kernel(const PagedAttention& attention) {
  const std::string settings =
      str(R"("function": "paged_attention", "scale": )", exactly(attention.scale),
          R"(, "window": )", attention.window ? str(*attention.window) : "null", R"(, "cap": )",
          exactly(attention.cap), ", ", kernel_precision(attention.precision));
  return call_kernel(kRaggedPaged, settings,
                     {{attention.query, {0}},
                      {attention.pages},
                      {attention.query_counts, {0}},
                      {attention.key_counts, {0}},
                      {attention.table, {0, 1}}},
                     {{attention.query.type(), {0}}})[0];
}

}  // namespace torch_tpu::ops
