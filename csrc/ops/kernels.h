// How a lowering asks for a kernel that JAX ships. Its text is made only once the program's sizes
// are final, by runtime/kernel_library.h.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "hlo/ops.h"
#include "ops/translation.h"

namespace torch_tpu::ops {

/// The op of a call that is not linked yet. Its attributes are the kind, a line break, and members
/// of a JSON object. Its lists are the axes that may be padded, of each operand and then each
/// result.
inline constexpr std::string_view kKernelCall = "torch_tpu.kernel";

struct KernelArray {
  hlo::Type type;
  /// Along these axes, zeros that are appended to the operands must leave the results as they are.
  hlo::Dims paddable;
};
struct KernelOperand {
  hlo::Value value;
  hlo::Dims paddable;
};

hlo::Values call_kernel(std::string_view kind, std::string_view settings,
                        const std::vector<KernelOperand>& operands,
                        const std::vector<KernelArray>& results);
std::string kernel_kind(const hlo::Instruction& call);

/// Has the program lowered again, with the reference in place of this kind of kernel. It is no
/// Error, which would be taken for the program's own.
class KernelRefused : public std::runtime_error {
 public:
  KernelRefused(std::string kind, const std::string& reason, bool is_fault)
      : std::runtime_error(reason), kind(std::move(kind)), is_fault(is_fault) {}

  std::string kind;
  bool is_fault;  // that the user should be warned of
};

/// Whether a kernel can multiply arrays of `dtype`, and if not why.
std::string kernel_dtype_obstacle(hlo::DType dtype);
/// The member of the settings that says how. Mosaic has one pass and six, but not three.
std::string kernel_precision(hlo::Precision precision);

/// Runs a kind of kernel beside its reference on a small input, and gives whether they agree.
using Trial = hlo::Value (*)(Op&);
std::map<std::string, Trial, std::less<>>& kernel_trials();

/// bfloat16 between -1 and 1, which differs with `seed`.
hlo::Value trial_input(hlo::Builder& builder, const hlo::Dims& dims, int seed);
/// Whether each pair agrees, as far as bfloat16 lets it.
hlo::Value all_close(const hlo::Values& actual, const hlo::Values& expected);

}  // namespace torch_tpu::ops
