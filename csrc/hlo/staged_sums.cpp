#include "hlo/staged_sums.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/text.h"

namespace torch_tpu::hlo {
namespace {

constexpr int64_t kTermsOfAnAxis = 32;  // the window of XLA's TreeReductionRewriter
constexpr int64_t kLongestChain = 64;
constexpr int64_t kLongestNarrowTotal = 32'768, kNarrowTerms = 8;

// Removes all of `text` up to the end of `mark`, and gives what stood before the mark.
std::string_view until(std::string_view& text, std::string_view mark) {
  const std::string_view before = text.substr(0, text.find(mark));
  text.remove_prefix(std::min(before.size() + mark.size(), text.size()));
  return before;
}

// Removes the numbers at the start of `text`, each with the `separator` that follows it.
std::vector<int64_t> numbers(std::string_view& text, std::string_view separator) {
  std::vector<int64_t> found;
  for (int64_t n = 0; std::from_chars(text.begin(), text.end(), n).ec == std::errc{};) {
    found.push_back(n);
    until(text, separator);
  }
  return found;
}

// A stablehlo.reduce of one operand, whose region only adds.
struct Sum {
  std::string_view result, operand, init, region, element, location;
  std::vector<int64_t> axes, dims;

  // Removes the instruction's five lines from `text`.
  static std::optional<Sum> read(std::string_view& text) {
    Sum sum;
    sum.result = until(text, " = \"stablehlo.reduce\"(");
    sum.operand = until(text, ", ");
    sum.init = until(text, ") ({\n");
    sum.region = until(text, "  }) {dimensions = array<i64: ");
    std::string_view axes = until(text, ">} : (tensor<");
    sum.axes = numbers(axes, ", ");
    sum.dims = numbers(text, "x");
    sum.element = until(text, ">, ");
    until(text, ") -> (");
    until(text, ")");
    sum.location = until(text, "\n");
    const bool only_adds = sum.init.find(',') == std::string_view::npos &&
                           std::ranges::count(sum.region, '\n') == 3 &&
                           sum.region.find(" = \"stablehlo.add\"(") != std::string_view::npos;
    const bool rounds = sum.element.find('f') != std::string_view::npos;
    return only_adds && rounds && !sum.axes.empty() ? std::optional(sum) : std::nullopt;
  }

  int64_t chain(int64_t axis) const { return std::min(dims[axis], kTermsOfAnAxis); }

  std::string type(std::span<const int64_t> sizes) const {
    std::string text = "tensor<";
    for (int64_t size : sizes) text += str(size, 'x');
    return str(text, element, '>');
  }

  // Sums the vector `from` into the result, a few neighbours in float32 and those in float64.
  // Widening the vector itself would take twice its memory.
  std::string widened_total(std::string_view prefix, std::string_view from) const {
    const int64_t groups = (dims[0] + kNarrowTerms - 1) / kNarrowTerms;
    const std::string narrow = str("tensor<", groups, "xf32>");
    const std::string wide = str("tensor<", groups, "xf64>");
    std::string wide_region(region);
    for (size_t at = 0; (at = wide_region.find("<f32>", at)) != wide_region.npos;)
      wide_region.replace(at, 5, "<f64>");
    const auto convert = [](const auto& to, const auto& of, const auto& before, const auto& after) {
      return str(to, " = \"stablehlo.convert\"(", of, ") : (", before, ") -> ", after, '\n');
    };
    return str(prefix, "_groups = \"stablehlo.reduce_window\"(", from, ", ", init, ") ({\n", region,
               "  }) {window_dimensions = array<i64: ", kNarrowTerms,
               ">, window_strides = array<i64: ", kNarrowTerms, ">, padding = dense<[[0, ",
               groups * kNarrowTerms - dims[0], "]]> : tensor<1x2xi64>} : (", type(dims),
               ", tensor<f32>) -> ", narrow, location, '\n',
               convert(str(prefix, "_wide"), str(prefix, "_groups"), narrow, wide),
               convert(str(prefix, "_init"), init, "tensor<f32>", "tensor<f64>"), prefix,
               "_total = \"stablehlo.reduce\"(", prefix, "_wide, ", prefix, "_init) ({\n",
               wide_region, "  }) {dimensions = array<i64: 0>} : (", wide,
               ", tensor<f64>) -> tensor<f64>", location, '\n',
               convert(result, str(prefix, "_total"), "tensor<f64>", "tensor<f32>"));
  }

  // The last axes go first, since their terms are next to each other in memory. With no barrier
  // between them, the compiler makes a sum of a broadcast a product, which takes no memory.
  std::string staged(std::string_view prefix, bool of_broadcast) && {
    std::ranges::sort(axes);
    std::string out;
    std::string from(operand);
    while (!axes.empty()) {
      if (!of_broadcast && element == "f32" && dims.size() == 1 && dims[0] > kLongestNarrowTotal)
        return out + widened_total(prefix, from);
      const std::string before = type(dims);
      std::vector<int64_t> stage;
      for (int64_t terms = 1; !axes.empty() && (terms *= chain(axes.back())) <= kLongestChain;) {
        stage.insert(stage.begin(), axes.back());
        dims.erase(dims.begin() + axes.back());
        axes.pop_back();
      }
      if (!std::exchange(of_broadcast, false)) {
        const std::string held = str(prefix, "_held", axes.size());
        out += str(held, " = \"stablehlo.optimization_barrier\"(", from, ") : (", before, ") -> ",
                   before, '\n');
        from = held;
      }
      const std::string to = axes.empty() ? std::string(result) : str(prefix, '_', axes.size());
      out += str(to, " = \"stablehlo.reduce\"(", from, ", ", init, ") ({\n", region,
                 "  }) {dimensions = array<i64: ", join(stage), ">} : (", before, ", ", type({}),
                 ") -> ", type(dims), location, '\n');
      from = to;
    }
    return out;
  }
};

// Calls `visit` with the text from each instruction of `op` on. Quotes within a string are escaped,
// so this finds none in one.
void for_each_instruction(std::string_view text, std::string_view op, const auto& visit) {
  const std::string mark = str(" = \"stablehlo.", op, "\"(");
  for (size_t at = text.find(mark); at != text.npos; at = text.find(mark, at + 1))
    visit(text.substr(text.rfind('%', at)));
}

// The values that repeat their operand's elements.
std::set<std::string_view> broadcasts_in(std::string_view text) {
  const auto elements = [](std::string_view& rest) {
    until(rest, "(tensor<");
    const std::vector<int64_t> dims = numbers(rest, "x");
    return std::reduce(dims.begin(), dims.end(), int64_t{1}, std::multiplies{});
  };
  std::set<std::string_view> names;
  for_each_instruction(text, "broadcast_in_dim", [&](std::string_view rest) {
    const std::string_view name = until(rest, " = ");
    const int64_t given = elements(rest);
    if (elements(rest) > given) names.insert(name);
  });
  return names;
}

}  // namespace

std::string with_staged_sums(std::string_view text) {
  const std::set<std::string_view> broadcasts = broadcasts_in(text);
  std::string out;
  size_t copied = 0;
  for_each_instruction(text, "reduce", [&](std::string_view rest) {
    const size_t at = text.size() - rest.size();
    std::optional<Sum> sum = Sum::read(rest);
    if (!sum) return;
    const bool of_broadcast = broadcasts.contains(sum->operand);
    out += str(text.substr(copied, at - copied),
               std::move(*sum).staged(str("%sum", at), of_broadcast));
    copied = text.size() - rest.size();
  });
  return out.append(text, copied);
}

}  // namespace torch_tpu::hlo
