#include "strict_plugin/rules.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <fstream>

#include "strict_plugin/settings.h"

namespace torch_tpu::strict {
namespace {

constexpr size_t kMostUntupledArguments = 2000;
constexpr int64_t kFewestPreciseChannels = 8;

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// "i64", "f64", or empty for a type that is not emulated.
std::string_view emulated_as(std::string_view element) {
  if (has(element, "f64")) return "f64";
  return element.ends_with("i64") ? "i64" : "";
}

bool takes(const Instruction& instruction, std::string_view emulated) {
  return std::ranges::any_of(
      instruction.types, [&](const Tensor& type) { return emulated_as(type.element) == emulated; });
}

std::vector<std::string> lines_of(const char* path) {
  std::ifstream file(str(PROJECT_ROOT, '/', path));
  require(file.is_open(), "the strict plugin cannot read ", path, " in ", PROJECT_ROOT);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  return lines;
}

// The vocabulary, and the code in the first column of the docs' table of unconfirmed forms.
std::set<std::string> allowed_words() {
  const auto confirmed = lines_of("tests/strict_plugin/vocabulary.txt");
  std::set<std::string> words(confirmed.begin(), confirmed.end());
  bool listing = false;
  for (const std::string& line : lines_of("docs/first_run.md")) {
    if (line.starts_with('#')) listing = line == "## Unconfirmed forms";
    if (!listing || !line.starts_with('|')) continue;
    const auto parts = split(split(line, "|").at(1), "`");
    for (size_t i = 1; i < parts.size(); i += 2) words.emplace(parts[i]);
  }
  return words;
}

void check_convolution(const Instruction& convolution) {
  if (!convolution.generic || !has(convolution.attributes, "precision HIGH")) return;
  const std::string_view layouts = convolution.attribute("#stablehlo.conv<[", "]->");
  const auto axis = [&](size_t operand, std::string_view label) {
    const auto labels = split(split(layouts, "]x[").at(operand), ", ");
    return std::ranges::find(labels, label) - labels.begin();
  };
  const auto size = [&](size_t operand, std::string_view label) {
    return convolution.types.at(operand).dims.at(axis(operand, label));
  };
  const auto groups = [&](std::string_view name) {
    return product_of(convolution.attribute(str(name, "_group_count = "), " "), ",");
  };
  int64_t channels = std::min(size(1, "i"), size(1, "o") / groups("feature") / groups("batch"));
  // A weight's gradient has the layer's input channels as its batch.
  if (axis(0, "b") > axis(0, "f")) channels = std::min(channels, size(0, "b") / groups("batch"));
  require(channels >= kFewestPreciseChannels, "libtpu may not finish compiling a convolution of ",
          channels, " channel(s) at HIGH or HIGHEST precision");
}

void check_range(const Instruction& constant) {
  std::string literals(constant.attribute("dense<", ">"));
  if (literals.starts_with('"')) return;  // a large constant of JAX's, as bytes
  std::erase_if(literals, [](char c) { return has("[]() ", {&c, 1}); });
  for (std::string_view literal : split(literals, ",")) {
    const std::string text(literal);
    const double size =
        std::abs(text.starts_with("0x") ? std::bit_cast<double>(std::stoull(text, nullptr, 16))
                                        : std::strtod(text.c_str(), nullptr));
    require(!std::isfinite(size) || size == 0 || (size >= FLT_MIN && size <= FLT_MAX),
            "the float64 constant ", size, " is outside a TPU's range, which is float32's");
  }
}

void check_instruction(const Instruction& instruction) {
  const std::string_view op = instruction.op;
  if (instruction.is_product())
    require(!takes(instruction, "i64"), "libtpu refuses ", op, " of 64-bit integers");
  if (op == "stablehlo.convolution") check_convolution(instruction);
  if (op == "stablehlo.fft") require(!takes(instruction, "f64"), "libtpu refuses a 64-bit FFT");
  if (op == "stablehlo.constant" && takes(instruction, "f64")) check_range(instruction);
  if (op == "stablehlo.select_and_scatter") {
    require(!takes(instruction, "f64") && !takes(instruction, "i64"),
            "libtpu refuses a 64-bit select_and_scatter");
    const auto sizes = split(instruction.attribute("window_dimensions = array<i64: ", ">"), ", ");
    require(std::ranges::count(sizes, "1") >= 2,
            "libtpu refuses a select_and_scatter without two axes that it does not pool");
  }
}

// Values are named by their numbers, and the arguments come first.
void check_placements(const Module& module) {
  std::set<std::string> on_host;
  for (size_t place : module.host_arguments) on_host.insert(str('%', place + 1));
  for (const Instruction& instruction : module.instructions) {
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      const bool is_there = on_host.contains(std::string(instruction.operands[i]));
      const bool is_expected = instruction.op == "func.return"
                                   ? module.host_results.contains(i)
                                   : instruction.placement() == "device";
      require(is_there == is_expected, instruction.op, " takes a value that is ",
              is_there ? "" : "not ", "in the host's memory");
    }
    if (instruction.placement() == "pinned_host") on_host.emplace(instruction.results);
    if (instruction.op == "func.return") return;
  }
}

}  // namespace

std::set<std::string> words_of(const Module& module) {
  std::set<std::string> words;
  for (const Tensor& type : module.arguments) words.emplace(type.element);
  for (const Instruction& instruction : module.instructions) {
    const std::string_view op = instruction.op;
    // Calls and returns are structure, and compute nothing.
    if (op.ends_with("return") || op == "call" || op == "func.call") continue;
    std::string word(op);
    if (op == "stablehlo.custom_call") {
      word = str('@', instruction.generic ? instruction.attribute("call_target_name = \"", "\"")
                                          : instruction.attribute("@", "("));
    }
    words.insert(word);
    for (const Tensor& type : instruction.types) {
      words.emplace(type.element);
      if (const auto wide = emulated_as(type.element); !wide.empty())
        words.insert(str(word, ':', wide));
    }
  }
  return words;
}

void check_rules(const Module& module, bool tupled_arguments) {
  require(tupled_arguments || module.arguments.size() <= kMostUntupledArguments, "over ",
          kMostUntupledArguments, " arguments must be passed as one tuple");
  for (const Instruction& instruction : module.instructions) check_instruction(instruction);
  check_placements(module);
  static const auto& allowed = *new std::set(allowed_words());
  for (const std::string& word : words_of(module)) {
    require(allowed.contains(word), "libtpu has not been seen to accept ", word,
            ", and docs/first_run.md does not list it as unconfirmed");
  }
}

}  // namespace torch_tpu::strict
