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

}  // namespace

std::string with_separate_updates(std::string_view text) {
  // Quotes within a string are escaped, so this cannot be part of one.
  constexpr std::string_view kWrite = " = \"stablehlo.dynamic_update_slice\"(";
  std::map<std::string_view, std::string> identities;  // by type
  std::string out, functions;
  size_t copied = 0;
  for (size_t at = text.find(kWrite); at != text.npos; at = text.find(kWrite, at + 1)) {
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
               '(', update, ") {mhlo.frontend_attributes = {inlineable = \"false\"}} : (", type,
               ") -> ", type, '\n', text.substr(line, operand - line), "%kept", at);
    copied = operand + update.size();
  }
  const size_t end = text.rfind('}');
  return out.append(text, copied, end - copied).append(functions).append(text, end);
}

}  // namespace torch_tpu::hlo
