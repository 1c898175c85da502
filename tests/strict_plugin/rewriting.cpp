#include "strict_plugin/rewriting.h"

#include <map>

#include "base/text.h"

namespace torch_tpu::strict {

Value Writer::emit(std::string_view op, const std::vector<Value>& operands, const Tensor& result,
                   std::string_view attributes) {
  std::string names;
  std::string types;
  for (const Value& operand : operands) {
    names += str(names.empty() ? "" : ", ", operand.name);
    types += str(types.empty() ? "" : ", ", operand.type.text());
  }
  Value value{str('%', prefix_, values_++), result};
  last_line_ = text_.size();
  text_ += str(value.name, " = \"stablehlo.", op, "\"(", names, ") {", attributes, "} : (", types,
               ") -> (", result.text(), ")\n");
  return value;
}

Value Writer::constant(const Tensor& type, std::string_view literal) {
  const Tensor scalar{{}, type.element};
  const Value one =
      emit("constant", {}, scalar, str("value = dense<", literal, "> : ", scalar.text()));
  return emit("broadcast_in_dim", {one}, type, "broadcast_dimensions = array<i64>");
}

std::string Writer::rewritten(const Module& module, std::string_view prefix, const Rule& rule) {
  Writer writer;
  writer.prefix_ = prefix;
  std::string out;
  const char* copied = module.text.begin();
  for (const Instruction& instruction : module.instructions) {
    if (!instruction.generic || instruction.line.ends_with("({") ||
        instruction.types.size() != instruction.operands.size() + 1 ||
        instruction.line.find("<{") != std::string_view::npos) {
      continue;
    }
    std::vector<Value> operands;
    for (std::string_view name : instruction.operands)
      operands.push_back({std::string(name), instruction.types[operands.size()]});
    std::string& lines = writer.text_;
    lines.clear();
    rule(writer, instruction, operands);
    if (lines.empty()) continue;
    const size_t last = writer.last_line_;
    lines.replace(last, lines.find(' ', last) - last, instruction.results);
    out.append(copied, instruction.line.begin()).append(lines);
    copied = instruction.line.end();
  }
  return out.append(copied, module.text.end());
}

namespace {

constexpr std::string_view kUpdate = "stablehlo.dynamic_update_slice";

// Behind a change of shape, the CPU compiler may update in place while it still reads the old
// elements. The product avoids that only where it knows of the CPU.
void update_by_selection(Writer& out, const std::vector<Value>& given) {
  const auto written = [&](const Value& base, const Value& update) {
    std::vector operands{base, update};
    operands.insert(operands.end(), given.begin() + 2, given.end());
    return out.emit("dynamic_update_slice", operands);
  };
  const Value none = out.constant(given[0].type.of("i1"), "false");
  const Value places = written(none, out.constant(given[1].type.of("i1"), "true"));
  const Value placed = written(out.emit("convert", {none}, given[0].type), given[1]);
  out.emit("select", {places, placed, given[0]}, given[0].type);
}

// It lacks some kernels for 16-bit operands, whose products are exact in float32.
void widen_product(Writer& out, const Instruction& product, const std::vector<Value>& given) {
  const Tensor& result = product.types.back();
  if (!given[0].type.element.ends_with("f16") || result.element != "f32") return;
  const auto widened = [&](const Value& x) { return out.emit("convert", {x}, x.type.of("f32")); };
  out.emit(product.name(), {widened(given[0]), widened(given[1])}, result, product.attributes);
}

}  // namespace

std::string safe_for_the_cpu(const Module& module) {
  std::map<std::string_view, std::string_view> makers;
  for (const Instruction& instruction : module.instructions)
    makers[instruction.results] = instruction.op;
  return Writer::rewritten(
      module, "safe", [&](Writer& out, const Instruction& each, const std::vector<Value>& given) {
        if (each.is_product()) widen_product(out, each, given);
        if (!each.placement().empty()) out.emit("optimization_barrier", given);
        if (each.op != kUpdate) return;
        const std::string_view maker = makers[each.operands[0]];
        if (!maker.empty() && maker != kUpdate) update_by_selection(out, given);
      });
}

}  // namespace torch_tpu::strict
