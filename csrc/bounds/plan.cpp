#include "bounds/plan.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::bounds {
namespace {

// Divides the last factor, which is fixed.
void divide(Layout& layout, int64_t divisor) {
  layout.back().size /= divisor;
  if (layout.back().size == 1) layout.pop_back();
}

double evaluate(const std::pair<const Dims, double>& term, const Dims& values) {
  double product = term.second;
  for (Quantity quantity : term.first) product *= static_cast<double>(values[quantity]);
  return product;
}

}  // namespace

int64_t size_of(const Layout& layout, const Dims& values) {
  int64_t size = 1;
  for (const Factor& factor : layout) size *= factor.in(values);
  return size;
}

void extend(Layout& layout, const Layout& inner) {
  for (const Factor& factor : inner) {
    if (factor.fixed() && !layout.empty() && layout.back().fixed()) {
      layout.back().size *= factor.size;
    } else if (factor.size != 1) {
      layout.push_back(factor);
    }
  }
}

Plan::Plan(const Outline& outline, Variation variation) : variation_(std::move(variation)) {
  const auto quantity = [&](Value value, int64_t axis) {
    return variation_.at(outline.place_of_size(value, axis));
  };
  const auto axes_of = [&](Value value) {
    Layout axes;
    for (int64_t axis = 0; axis < value.rank(); ++axis)
      extend(axes, as_factor(quantity(value, axis)));
    return axes;
  };
  outline.for_each([&](const Instruction& instruction) {
    if (instruction.op == "stablehlo.reshape" && instruction.results[0].numel() > 0) {
      find_factors(axes_of(instruction.operands[0]), axes_of(instruction.results[0]));
    }
  });
  for (Quantity each = 0; std::cmp_less(each, variation_.quantities()); ++each)
    layouts_.push_back(flattened(each));

  std::set<uint32_t> arguments;
  for (Value argument : outline.function().arguments) {
    arguments.insert(argument.id());
    add_work(outline, argument);
  }
  outline.for_each([&](const Instruction& instruction) {
    count_work(outline, instruction);
    if (instruction.op != "stablehlo.concatenate") return;
    const Quantity from = quantity(instruction.operands[0], instruction.axes[0]);
    const Quantity to = quantity(instruction.results[0], instruction.axes[0]);
    const auto is_short = [&](Value part) {
      return !variation_.varies(quantity(part, instruction.axes[0]));
    };
    if (arguments.contains(instruction.operands[0].id()) && from != to && bounded_.contains(from) &&
        bounded_.contains(to) &&
        std::all_of(instruction.operands.begin() + 1, instruction.operands.end(), is_short)) {
      growth_.emplace(from, to);
    }
  });
}

Layout Plan::as_factor(Quantity quantity) const {
  if (variation_.varies(quantity)) return {{.quantity = quantity}};
  return {{.size = variation_.history(quantity)[0]}};
}

// Matches the two sides of a reshape from the inside, as far as they allow.
void Plan::find_factors(Layout a, Layout b) {
  const auto latest = [&](const Factor& factor) {
    return factor.fixed() ? factor.size : variation_.history(factor.quantity).back();
  };
  while (!a.empty() && !b.empty()) {
    if (latest(a.back()) < latest(b.back()) || a.back().fixed()) std::swap(a, b);
    if (a.back().fixed() && !b.back().fixed()) std::swap(a, b);
    const Factor larger = a.back();
    if (larger == b.back()) {
      a.pop_back();
      b.pop_back();
    } else if (larger.fixed()) {
      const int64_t common = std::gcd(larger.size, b.back().size);
      if (common == 1) return;
      divide(a, common);
      divide(b, common);
    } else if (factors_.contains(larger.quantity) || take_factors(larger.quantity, b)) {
      a.pop_back();
      extend(a, factors_[larger.quantity]);
    } else {
      return;
    }
  }
}

// Whether the inner end of `from` multiplies to `whole` in every sample. Those are then its
// factors.
bool Plan::take_factors(Quantity whole, const Layout& from) {
  Dims rest = variation_.history(whole);
  Layout taken;
  const auto is_one = [](int64_t size) { return size == 1; };
  for (Factor factor : std::views::reverse(from)) {
    if (std::ranges::all_of(rest, is_one)) break;
    const int64_t available = factor.size;
    for (int64_t size : rest) factor.size = factor.fixed() ? std::gcd(factor.size, size) : 0;
    for (size_t i = 0; i < rest.size(); ++i) {
      const int64_t size = factor.fixed() ? factor.size : variation_.history(factor.quantity)[i];
      if (rest[i] % size != 0) return false;
      rest[i] /= size;
    }
    taken.insert(taken.begin(), factor);
    if (factor.size != available) break;
  }
  if (taken.size() < 2 || !std::ranges::all_of(rest, is_one)) return false;
  factors_[whole] = std::move(taken);
  return true;
}

Layout Plan::flattened(Quantity quantity) const {
  const auto found = factors_.find(quantity);
  if (found == factors_.end()) return as_factor(quantity);
  Layout layout;
  for (const Factor& factor : found->second)
    extend(layout, factor.fixed() ? Layout{factor} : flattened(factor.quantity));
  return layout;
}

void Plan::add_work(const Outline& outline, Value value, bool is_view, Layout more) {
  for (int64_t axis = 0; axis < value.rank(); ++axis) extend(more, layout(outline, value, axis));
  Dims monomial;
  double each = 1;
  for (const Factor& factor : more) {
    if (factor.fixed()) {
      each *= static_cast<double>(factor.size);
    } else {
      monomial.push_back(factor.quantity);
      bounded_.insert(factor.quantity);
    }
  }
  std::ranges::sort(monomial);
  // A view takes no arithmetic, but it may be stored, as zeros that are a result are.
  work_[monomial] = is_view ? std::max(work_[monomial], each) : work_[monomial] + each;
}

void Plan::count_work(const Outline& outline, const Instruction& instruction) {
  const std::string_view op = instruction.op;
  const bool is_view = op == "stablehlo.reshape" || op == "stablehlo.transpose" ||
                       op == "stablehlo.broadcast_in_dim";
  Layout summed;
  if (op == "stablehlo.dot_general" || op == "stablehlo.convolution") {
    const Value second = instruction.operands[1];
    const Dims axes = op == "stablehlo.dot_general"
                          ? instruction.lists[1]
                          : hlo::other_axes(second.rank(), {instruction.lists[4][0]});
    summed.push_back({.size = 2});
    for (int64_t axis : axes) extend(summed, layout(outline, second, axis));
  }
  if (op == "stablehlo.reduce") add_work(outline, instruction.operands[0]);
  for (Value result : instruction.results) add_work(outline, result, is_view, summed);
}

Padding Plan::padding(const Outline& outline, Value value, const Dims& lengths,
                      const Dims& bounds) const {
  Padding padding;
  for (int64_t axis = 0; axis < value.rank(); ++axis) {
    for (const Factor& factor : layout(outline, value, axis)) {
      padding.lengths.push_back(factor.in(lengths));
      padding.bounds.push_back(factor.in(bounds));
    }
  }
  return padding;
}

bool Plan::grows(Quantity quantity) const {
  return std::ranges::any_of(
      growth_, [&](const auto& step) { return step.first == quantity || step.second == quantity; });
}

std::vector<const Instruction*> Plan::tables(const Outline& outline) const {
  std::vector<const Instruction*> found;
  outline.for_each([&](const Instruction& each) {
    if (!each.entries.empty() &&
        (variation_.varies(variation_.at(outline.place_of_table(each))) ||
         variation_.varies(variation_.at(outline.place_of_size(each.results[0], 0)))))
      found.push_back(&each);
  });
  return found;
}

std::optional<Dims> Plan::lengths(const Dims& numbers) const {
  std::optional<Dims> values = variation_.read(numbers);
  const auto multiplies = [&](const auto& entry) {
    return (*values)[entry.first] == size_of(entry.second, *values);
  };
  return values && std::ranges::all_of(factors_, multiplies) ? values : std::nullopt;
}

double Plan::work(const Dims& values) const {
  double total = 0;
  for (const auto& term : work_) total += evaluate(term, values);
  return total;
}

bool Plan::swells(const Dims& lengths, const Dims& bounds) const {
  return std::ranges::any_of(work_, [&](const auto& term) {
    return evaluate(term, bounds) >
           (policy::kMostSwelling * evaluate(term, lengths)) + policy::kSmallSwelling;
  });
}

}  // namespace torch_tpu::bounds
