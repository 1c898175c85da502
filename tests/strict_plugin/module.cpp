#include "strict_plugin/module.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "strict_plugin/settings.h"

namespace torch_tpu::strict {
namespace {

constexpr size_t kNone = std::string_view::npos;

std::string_view between(std::string_view text, std::string_view start, std::string_view end) {
  const size_t at = text.find(start);
  if (at == kNone) return {};
  text.remove_prefix(at + start.size());
  return text.substr(0, text.find(end));
}

std::vector<Tensor> tensors_in(std::string_view text) {
  constexpr std::string_view kStart = "tensor<";
  std::vector<Tensor> tensors;
  for (size_t at = text.find(kStart); at != kNone; at = text.find(kStart)) {
    text.remove_prefix(at + kStart.size());
    Tensor& tensor = tensors.emplace_back();
    while (std::isdigit(text.at(0)) != 0) {
      const char* end = std::from_chars(text.begin(), text.end(), tensor.dims.emplace_back()).ptr;
      text.remove_prefix(end - text.begin() + 1);
    }
    tensor.element = text.substr(0, text.find('>') + (text.starts_with("complex") ? 1 : 0));
  }
  return tensors;
}

// From the line that ends an instruction.
void read_signature(Instruction& instruction, std::string_view line) {
  const size_t colon = line.rfind(instruction.generic ? " : (" : " : ");
  if (colon == kNone) return;
  instruction.types = tensors_in(line.substr(colon));
  const size_t brace = line.find(") {");
  instruction.attributes = line.substr(0, colon);
  if (instruction.generic)
    instruction.attributes = brace < colon ? line.substr(brace + 3, colon - brace - 4) : "";
}

Instruction read_start(std::string_view line) {
  const size_t equals = line.find(" = ");
  Instruction instruction{.line = line};
  std::string_view rest = line;
  if (line.starts_with('%')) {
    instruction.results = line.substr(0, equals);
    rest.remove_prefix(equals + 3);
  }
  instruction.generic = rest.starts_with('"');
  if (instruction.generic) {
    instruction.op = between(rest, "\"", "\"");
    instruction.operands = split(between(rest, "(", ")"), ", ");
  } else {
    instruction.op = rest.substr(0, rest.find_first_of(" ("));
  }
  return instruction;
}

}  // namespace

std::string Tensor::text() const {
  std::string out = "tensor<";
  for (int64_t dim : dims) out += str(dim, 'x');
  return str(out, element, '>');
}

std::string_view Instruction::attribute(std::string_view key, std::string_view end) const {
  return between(attributes, key, end);
}

Module::Module(std::string_view source) : text(source) {
  std::vector<size_t> open;
  for (std::string_view line : split(source, "\n")) {
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    if (line.starts_with("func.func") && line.find("@main(") != kNone) {
      for (std::string_view argument : split(between(line, "@main(%", " -> "), ", %")) {
        if (argument.find("tf.aliasing_output") != kNone || argument.find("buffer_donor") != kNone)
          donated.push_back(std::ssize(arguments));
        if (argument.find("pinned_host") != kNone) host_arguments.insert(arguments.size());
        arguments.push_back(tensors_in(argument).at(0));
      }
      const auto results = split(line.substr(std::min(line.find(" -> "), line.size())), "tensor<");
      for (size_t i = 1; i < results.size(); ++i) {
        if (results[i].find("pinned_host") != kNone) host_results.insert(i - 1);
      }
    } else if (line.starts_with("})") && !open.empty()) {
      read_signature(instructions[open.back()], line);
      open.pop_back();
    } else if (line.starts_with('%') || line.starts_with('"') || line.starts_with("stablehlo.")) {
      instructions.push_back(read_start(line));
      if (line.ends_with("({")) {
        open.push_back(instructions.size() - 1);
      } else {
        read_signature(instructions.back(), line);
      }
    }
  }
}

}  // namespace torch_tpu::strict
