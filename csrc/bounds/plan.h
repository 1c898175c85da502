// What the samples of one structure say about padding it: where the padding of each size lies, and
// what it costs.
#pragma once

#include <map>
#include <set>

#include "bounds/padding.h"
#include "bounds/variation.h"

namespace torch_tpu::bounds {

/// A size that varies, or else a fixed one.
struct Factor {
  static constexpr Quantity kFixed = -1;
  Quantity quantity = kFixed;
  int64_t size = 0;  // if it is fixed

  bool fixed() const { return quantity == kFixed; }
  /// Given each quantity's length, or each one's bound.
  int64_t in(const Dims& values) const { return fixed() ? size : values[quantity]; }
  bool operator==(const Factor&) const = default;
};

/// The factors of an axis, outermost first, each of which is padded by itself. So batch and
/// sequence merge into rows, and part again, without moving an element.
using Layout = std::vector<Factor>;

int64_t size_of(const Layout& layout, const Dims& values);
/// Appends `inner`. Fixed factors that meet become one.
void extend(Layout& layout, const Layout& inner);

class Plan {
 public:
  Plan(const Outline& outline, Variation variation);

  const Variation& variation() const { return variation_; }
  /// Axes of one quantity all have one layout. It follows the first reshape that splits or merges
  /// them.
  const Layout& layout(Quantity quantity) const { return layouts_[quantity]; }
  const Layout& layout(const Outline& outline, Value value, int64_t axis) const {
    return layout(variation_.at(outline.place_of_size(value, axis)));
  }
  /// The buffer that a program takes or gives for `value`, with an axis for each factor.
  Padding padding(const Outline& outline, Value value, const Dims& lengths,
                  const Dims& bounds) const;

  /// The quantities that need a bound: sizes that vary and have no factors.
  const std::set<Quantity>& bounded() const { return bounded_; }
  /// Each size of an argument that the program appends to, as to a cache, with what it becomes.
  const std::map<Quantity, Quantity>& growth() const { return growth_; }
  bool grows(Quantity quantity) const;

  /// Those whose entries vary. The program takes them after its lengths, each up to its bound.
  std::vector<const Instruction*> tables(const Outline& outline) const;

  /// Each quantity's value, if `numbers` follow the pattern of the samples.
  std::optional<Dims> lengths(const Dims& numbers) const;
  /// The arithmetic operations, and at least each array's elements, at these lengths or bounds.
  double work(const Dims& values) const;
  /// Whether the arrays of some shape would take far more memory within `bounds`.
  bool swells(const Dims& lengths, const Dims& bounds) const;

 private:
  Layout as_factor(Quantity quantity) const;
  void find_factors(Layout a, Layout b);
  bool take_factors(Quantity whole, const Layout& from);
  Layout flattened(Quantity quantity) const;
  void count_work(const Outline& outline, const Instruction& instruction);
  void add_work(const Outline& outline, Value value, bool is_view = false, Layout more = {});

  Variation variation_;
  std::map<Quantity, Layout> factors_;
  std::vector<Layout> layouts_;
  std::set<Quantity> bounded_;
  std::map<Quantity, Quantity> growth_;
  std::map<Dims, double> work_;  // a polynomial in the bounded quantities
};

}  // namespace torch_tpu::bounds
