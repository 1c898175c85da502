// StableHLO text, read a line at a time. The product's generic syntax is taken apart in full. Of
// the custom syntax that JAX's functions bring, only ops and element types are known.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace torch_tpu::strict {

struct Tensor {
  std::vector<int64_t> dims;
  std::string_view element;

  std::string text() const;
  Tensor of(std::string_view other) const { return {dims, other}; }
};

struct Instruction {
  /// The text of one with regions runs only up to the first of them.
  std::string_view line;
  std::string_view op;
  bool generic = false;
  std::string_view results, attributes;
  std::vector<std::string_view> operands;
  /// Those of the operands, and then of the results.
  std::vector<Tensor> types;

  /// Without its dialect.
  std::string_view name() const { return op.substr(op.find('.') + 1); }
  bool is_product() const { return op == "stablehlo.dot_general" || op == "stablehlo.convolution"; }
  /// The kind of memory that it copies its operand to, if that is what it does.
  std::string_view placement() const { return attribute("_xla_buffer_placement = \"", "\""); }
  /// What follows `key` in the attributes, up to `end`. Empty if it is not there.
  std::string_view attribute(std::string_view key, std::string_view end) const;
};

/// It refers to the text.
struct Module {
  explicit Module(std::string_view source);

  std::string_view text;
  std::vector<Instruction> instructions;
  /// The types of the entry's arguments, and the places of those that it may take over.
  std::vector<Tensor> arguments;
  std::vector<int64_t> donated;
  /// The places of the arguments and results that are in the host's memory.
  std::set<size_t> host_arguments, host_results;
};

}  // namespace torch_tpu::strict
