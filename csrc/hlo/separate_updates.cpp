#include "hlo/separate_updates.h"

#include <map>

#include "base/text.h"

namespace torch_tpu::hlo {
namespace {

// The second item of the list that opens at or after `from`.
std::string_view second_item(std::string_view text, size_t from) {
  const size_t begin = text.find(", ", from) + 2;
  return text.substr(begin, text.find_first_of(",)", begin) - begin);
}

// What follows the name of a function that is one write. `types` are "(a, b, ...) -> (a)".
std::string write_function(std::string_view types) {
  const size_t close = types.find(')');
  std::string parameters, names;
  for (size_t at = 1; at < close;) {
    const size_t end = std::min(types.find(", ", at), close);
    const std::string name = str(names.empty() ? "" : ", ", "%x", at);
    parameters += str(name, ": ", types.substr(at, end - at));
    names += name;
    at = end + 2;
  }
  const std::string_view result = types.substr(1, types.find(", ") - 1);
  return str('(', parameters, ") -> ", result, " { %y = \"stablehlo.dynamic_update_slice\"(", names,
             ") : ", types, " return %y : ", result, " }\n");
}

}  // namespace

std::string with_separate_updates(std::string_view text) {
  // Quotes within a string are escaped, so this cannot be part of one.
  constexpr std::string_view kWrite = " = \"stablehlo.dynamic_update_slice\"(";
  constexpr std::string_view kApart = " {mhlo.frontend_attributes = {inlineable = \"false\"}} : ";
  const size_t main = text.find("@main(");
  const std::string_view parameters = text.substr(main, text.find('\n', main) - main);
  std::map<std::string_view, std::string> identities, writes;  // by type
  std::string out, functions;
  size_t copied = 0;
  for (size_t at = text.find(kWrite); at != text.npos; at = text.find(kWrite, at + 1)) {
    const size_t first = at + kWrite.size(), close = text.find(')', first);
    if (parameters.find(str(text.substr(first, text.find(',', first) - first), ':')) != text.npos) {
      const size_t begin = text.find('(', close);
      const std::string_view types =
          text.substr(begin, text.find(')', text.find("-> ", begin)) + 1 - begin);
      const auto [write, is_new] = writes.try_emplace(types, str("@write", writes.size()));
      if (is_new) functions += str("func.func private ", write->second, write_function(types));
      out += str(text.substr(copied, at - copied), " = func.call ", write->second, '(',
                 text.substr(first, close + 1 - first), kApart);
      copied = begin;
      continue;
    }
    const std::string_view update = second_item(text, at);
    const std::string_view type = second_item(text, text.find(" : (", at));
    const auto [identity, is_new] = identities.try_emplace(type, str("@keep", identities.size()));
    if (is_new) {
      functions += str("func.func private ", identity->second, "(%x: ", type, ") -> ", type,
                       " { return %x : ", type, " }\n");
    }
    const size_t line = text.rfind('\n', at) + 1;
    const size_t operand = update.data() - text.data();
    out += str(text.substr(copied, line - copied), "  %kept", at, " = func.call ", identity->second,
               '(', update, ')', kApart, '(', type, ") -> ", type, '\n',
               text.substr(line, operand - line), "%kept", at);
    copied = operand + update.size();
  }
  const size_t end = text.rfind('}');
  return out.append(text, copied, end - copied).append(functions).append(text, end);
}

}  // namespace torch_tpu::hlo
