#include "graph/graph.h"

#include "base/text.h"

namespace torch_tpu::graph {
namespace {

std::string name_of(Slot slot) { return str(is_input(slot) ? "%in" : "%", slot & ~kInput); }

std::string listed(const auto& items, const auto& text_of) {
  std::string text;
  for (const auto& item : items) text += str(text.empty() ? "" : ", ", text_of(item));
  return text;
}

}  // namespace

std::string constants_of(const ops::Operation& operation) {
  std::vector<std::string> texts;
  for (const ops::Argument& argument : operation.arguments) {
    std::string text = argument.text;
    if (argument.kind == ops::Argument::Kind::Number) text = str(argument.number.real);
    if (argument.kind == ops::Argument::Kind::Shape) text = str(argument.type.dims);
    if (!argument.ints.empty()) text = str(argument.ints);
    if (!text.empty()) texts.push_back(std::move(text));
  }
  return listed(texts, std::identity{});
}

std::set<Slot> Graph::on_host() const {
  std::set<Slot> offloaded, found;
  for (const Node& node : nodes) {
    if (node.operation->offloads) offloaded.insert(node.results[0]);
    if (node.operation->reloads && is_input(node.operands[0])) found.insert(node.operands[0]);
  }
  for (Slot output : outputs) {
    if (offloaded.contains(output)) found.insert(output);
  }
  return found;
}

std::string Graph::text() const {
  const auto typed = [&](Slot slot) {
    return str(name_of(slot), ": ", type(slot).dtype, type(slot).dims);
  };
  std::string text;
  for (Slot i = 0; i < inputs.size(); ++i) {
    const std::optional<size_t>& successor = inputs[i].successor;
    text += str("input ", typed(i | kInput),
                successor ? ", becomes " + name_of(outputs[*successor]) : "", '\n');
  }
  for (const Node& node : nodes) {
    const std::string scalars = listed(node.scalars, [](uint32_t i) { return str('$', i); });
    const char* phase = node.recomputed ? "  # recomputed" : "  # backward";
    text += str(node.starts_part ? "split\n" : "", listed(node.results, typed), " = ",
                node.operation->name, '(', listed(node.operands, name_of),
                node.operands.empty() || scalars.empty() ? "" : ", ", scalars, ')',
                node.backward ? phase : "", '\n');
  }
  return text + str("return ", listed(outputs, name_of), '\n');
}

}  // namespace torch_tpu::graph
