// Compile options for XLA's CPU plugin.
#pragma once

#include "pjrt/client.h"

namespace torch_tpu::pjrt {

/// Without these it gives wrong values.
inline Options cpu_compile_options() {
  return {
      // Its fast max and min lose NaN.
      {"xla_cpu_enable_fast_min_max", false},
      // XNNPACK packs a product's second operand once if that is an argument, and packs it again
      // only when its address changes. New values at the same address are ignored.
      {"xla_cpu_use_xnnpack", false},
  };
}

/// With these it compiles a step 2 to 5 times as fast, and the step takes as many times as long.
inline Options quick_cpu_compile_options(std::string_view text) {
  return {{"xla_backend_optimization_level", int64_t{0}},
          {"xla_llvm_disable_expensive_passes", true},
          // Setting LLVM up for each of its 32 modules would take a fifth of the compile.
          {"xla_cpu_parallel_codegen_split_count", int64_t{1}},
          // Only the optimiser reads these, and the usual scheduler is the slower to run.
          {"xla_llvm_enable_alias_scope_metadata", false},
          {"xla_llvm_enable_noalias_metadata", false},
          {"xla_llvm_enable_invariant_load_metadata", false},
          {"xla_cpu_enable_concurrency_optimized_scheduler", false},
          // The older emitters round float8 wrongly.
          {"xla_cpu_use_fusion_emitters", text.find("f8E") != std::string_view::npos}};
}

}  // namespace torch_tpu::pjrt
