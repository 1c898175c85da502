// Grouped products by JAX's megablox kernels. torch_tpu_kernels/megablox.py is the other side.
#include "base/policy.h"
#include "ops/kernels.h"
#include "ops/linalg/grouped_matmul.h"

namespace torch_tpu::ops {
namespace {

constexpr std::string_view kMegablox = "megablox";

std::string megablox_settings(std::string_view function, Value a, Precision precision) {
  return str(R"("function": ")", function, R"(", )",
             kernel_precision(precision_for(a.dtype(), precision)));
}

// Uneven groups, one of them empty, and rows that belong to none.
Value try_megablox(Op& op) {
  Builder& builder = op.builder();
  const Value ends = table(builder, DType::I32, std::vector{100.0, 100.0, 330.0, 500.0});
  const Value x = trial_input(builder, {512, 256}, 1);
  const Value weights = trial_input(builder, {4, 256, 256}, 2);
  const Value turned = transpose(weights, {0, 2, 1});
  const Value columns = trial_input(builder, {256, 512}, 3);
  const Precision precision = Precision::Default;
  return all_close({megablox_by_rows(precision, x, weights, ends, x.dtype()),
                    megablox_by_rows(precision, x, turned, ends, x.dtype()),
                    megablox_by_shared_axis(precision, columns, x, ends, x.dtype())},
                   {loop_by_rows(op, precision, x, weights, ends, x.dtype()),
                    loop_by_rows(op, precision, x, turned, ends, x.dtype()),
                    loop_by_shared_axis(op, precision, columns, x, ends, x.dtype())});
}
TORCH_TPU_AT_LOAD = kernel_trials().emplace(kMegablox, try_megablox).second;

}  // namespace

Value megablox_by_rows(Precision precision, Value a, Value b, Value ends, DType dtype) {
  const Type result{dtype, {a.size(0), b.size(2)}};
  // The kernel reads a linear layer's weight as it is stored.
  const Instruction* turn = b.builder().made_by(b, "stablehlo.transpose");
  const bool transposed = turn != nullptr && turn->axes == Dims{0, 2, 1};
  return call_kernel(kMegablox,
                     megablox_settings(transposed ? "transposed_by_rows" : "by_rows", a, precision),
                     {{a, {0}}, {transposed ? turn->operands[0] : b}, {ends}}, {{result, {0}}})[0];
}

Value megablox_by_shared_axis(Precision precision, Value a, Value b, Value ends, DType dtype) {
  const Type result{dtype, {ends.numel(), a.size(0), b.size(1)}};
  return call_kernel(kMegablox, megablox_settings("by_shared_axis", a, precision),
                     {{transpose(a, {1, 0}), {0}}, {b, {0}}, {ends}}, {{result}})[0];
}

bool takes_megablox(Op& op, Value a, Value b, Value ends) {
  constexpr int64_t kLanes = 128;
  const bool by_rows = b.rank() == 3;
  std::string obstacle = kernel_dtype_obstacle(a.dtype());
  if (a.size(by_rows ? 0 : 1) < policy::kFewestKernelRows || ends.numel() == 0 ||
      std::min(a.size(by_rows ? 1 : 0), b.size(-1)) < kLanes) {
    obstacle = "the matrices are smaller than its tile";
  }
  const std::string what = str("a grouped product of ", a.dtype(), a.dims(), " and ", b.dims());
  return op.translation().takes_kernel({what, std::string(kMegablox), std::move(obstacle)});
}

}  // namespace torch_tpu::ops
