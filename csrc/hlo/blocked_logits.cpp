#include "hlo/blocked_logits.h"

#include <algorithm>
#include <set>

#include "base/policy.h"
#include "hlo/slicing.h"

namespace torch_tpu::hlo {
namespace {

// An instruction that makes something smaller of an array of the logits' size.
struct Exit {
  const Instruction* instruction;
  /// Where its results have the rows. Without that it sums over them, along `summed` of each
  /// operand.
  std::optional<Span> rows;
  std::vector<std::optional<Span>> summed;
};

bool combines_by(const Instruction& instruction, std::string_view op) {
  if (instruction.op != "stablehlo.reduce") return false;
  const auto& body = instruction.regions[0].body;
  return body.size() == 1 && body[0]->op == op;
}

class Logits {
 public:
  Logits(Value product, const Values& results)
      : builder_(product.builder()),
        product_(product),
        results_(results),
        rows_(product.numel() / product.size(-1)),
        reach_(builder_.value_count()) {}

  /// Finds the exits that one loop can serve. False if the logits would be held all the same.
  bool find_exits();
  bool has_softmax() const { return has_exponential_ && has_maximum_; }
  /// The results of the exits by their ids, from blocks of `size`. Empty if that fails.
  std::map<uint32_t, Value> in_blocks(int64_t size);

 private:
  // How a value depends on the logits: not at all, a row on the same row, or on a whole loop's
  // work.
  enum class Reach : uint8_t { None, Row, All };

  Reach reach(Value x) const { return x.id() < reach_.size() ? reach_[x.id()] : Reach::None; }
  std::optional<Span> rows_of(Value x) const;
  std::optional<Exit> as_exit(const Instruction& instruction) const;
  bool follow(const Instruction& instruction);
  Values step(const Term& start, int64_t size, const Values& state);

  Builder& builder_;
  Value product_;
  const Values& results_;
  int64_t rows_;
  std::vector<Reach> reach_;
  std::set<uint32_t> held_;  // the logits, and the arrays of their size that are made of them
  std::vector<Exit> exits_;
  bool has_exponential_ = false, has_maximum_ = false;
};

// None unless it has the logits' shape, or that of their transpose.
std::optional<Span> Logits::rows_of(Value x) const {
  if (x.numel() != product_.numel()) return std::nullopt;
  if (x.size(-1) == product_.size(-1)) return Span{0, x.rank() - 1};
  return x.size(0) == product_.size(-1) ? std::optional(Span{1, x.rank()}) : std::nullopt;
}

std::optional<Exit> Logits::as_exit(const Instruction& instruction) const {
  const Values& operands = instruction.operands;
  const auto held = std::ranges::find_if(operands, [&](Value x) { return held_.contains(x.id()); });
  const std::optional<Span> rows = held == operands.end() ? std::nullopt : rows_of(*held);
  if (!rows) return std::nullopt;
  const Dims columns = other_axes(held->rank(), rows->axes());
  const int64_t rank = instruction.results[0].rank();
  if (instruction.op == "stablehlo.reduce") {
    if (instruction.axes == columns) return Exit{&instruction, Span{0, rank}};
    const auto is_summed = [&](int64_t axis) { return contains(instruction.axes, axis); };
    if (combines_by(instruction, "stablehlo.add") && std::ranges::all_of(rows->axes(), is_summed))
      return Exit{&instruction, std::nullopt, {rows, std::nullopt}};
  }
  if (instruction.op != "stablehlo.dot_general" || !instruction.lists[2].empty())
    return std::nullopt;
  const bool is_left = held == operands.begin();
  const Dims& contracted = instruction.lists[is_left ? 0 : 1];
  const int64_t count = rows->end - rows->begin;
  if (contracted == columns)
    return Exit{&instruction, is_left ? Span{0, count} : Span{rank - count, rank}};
  const std::vector summed{Span::of(instruction.lists[0]), Span::of(instruction.lists[1])};
  if (contracted != rows->axes() || !summed[0] || !summed[1]) return std::nullopt;
  return Exit{&instruction, std::nullopt, summed};
}

bool Logits::follow(const Instruction& instruction) {
  const Value first = instruction.results[0];
  Reach reached = Reach::None;
  bool uses_held = false;
  for (Value used : instruction.uses()) {
    reached = std::max(reached, reach(used));
    uses_held |= held_.contains(used.id());
  }
  if (first.id() == product_.id()) reached = Reach::Row;
  if (reached == Reach::None) return true;

  const std::string_view op = instruction.op;
  const bool keeps_rows = instruction.elementwise || op == "stablehlo.reshape" ||
                          op == "stablehlo.transpose" || op == "stablehlo.broadcast_in_dim";
  const bool is_large = keeps_rows && rows_of(first);
  if (first.id() == product_.id() || (is_large && (uses_held || reached == Reach::Row))) {
    held_.insert(first.id());
    has_exponential_ |= op == "stablehlo.exponential";
  } else if (uses_held) {
    const std::optional<Exit> exit = as_exit(instruction);
    if (!exit) return false;
    has_maximum_ |= combines_by(instruction, "stablehlo.maximum");
    if (reached == Reach::Row) exits_.push_back(*exit);
    if (!exit->rows || first.numel() != rows_) reached = Reach::All;
  } else if (!keeps_rows || first.numel() != rows_) {
    reached = Reach::All;
  }
  for (Value result : instruction.results) reach_[result.id()] = reached;
  return true;
}

bool Logits::find_exits() {
  const std::vector<bool> needed = builder_.needed(results_);
  for (const Instruction* instruction : builder_.function(results_).body) {
    if (instruction->among(needed) && !follow(*instruction)) return false;
  }
  return !exits_.empty() &&
         std::ranges::none_of(results_, [&](Value x) { return held_.contains(x.id()); });
}

// The state has each result of each exit, with the axes of its rows merged.
Values Logits::step(const Term& start, int64_t size, const Values& state) {
  Slicer slicer(start, size, [&](Value x, Span) {
    const Instruction* reduction = builder_.made_by(x, "stablehlo.reduce");
    return reach(x) == Reach::Row || rows_of(reduction == nullptr ? x : reduction->operands[0]);
  });
  const Value offset = constant(builder_, DType::I32, start);
  Values next;
  for (const Exit& exit : exits_) {
    const Instruction& instruction = *exit.instruction;
    builder_.set_location(builder_.location_of(instruction));
    if (const std::optional<Span> rows = exit.rows) {
      const bool is_shared = reach(instruction.results[0]) == Reach::Row;
      for (size_t i = 0; i < instruction.results.size(); ++i) {
        const Value part = is_shared ? slicer.part(instruction.results[i], *rows)
                                     : slicer.parts(instruction, *rows).at(i);
        next.push_back(
            dynamic_update_slice_in_dim(state[next.size()], part, rows->end - 1, offset));
      }
      continue;
    }
    Values operands = instruction.operands;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (const auto& span = exit.summed[i]) operands[i] = slicer.part(operands[i], *span);
    }
    const Value term = emit_like(instruction, operands, {instruction.results[0].dims()})[0];
    next.push_back(state[next.size()] + term);
  }
  return next;
}

std::map<uint32_t, Value> Logits::in_blocks(int64_t size) {
  builder_.set_location(builder_.location_of(*builder_.maker(product_)));
  Values wholes;
  Values state;
  for (const Exit& exit : exits_) {
    for (Value result : exit.instruction->results) {
      Type type = result.type();
      const Dims axes = exit.rows.value_or(Span{}).axes();
      for (int64_t axis : axes) type.dims[axis] = axis == axes.back() ? rows_ : 1;
      wholes.push_back(result);
      state.push_back(full(builder_, type, 0));
    }
  }
  const int64_t trips = rows_ / size;
  if (rows_ % size != 0) state = step(trips * size, rows_ % size, state);
  state.push_back(constant(builder_, DType::I32, 0));
  state = while_loop(
      state, [&](const Values& s) { return s.back() < trips; },
      [&](const Values& s) {
        Values next = step(s.back() * size, size, s);
        next.push_back(s.back() + 1);
        return next;
      });

  // Where the slicer had no rule, the loop reads something of the whole logits.
  const std::vector<bool> needed = builder_.needed(state);
  if (needed[product_.id()]) return {};
  std::map<uint32_t, Value> made;
  for (size_t i = 0; i < wholes.size(); ++i)
    made[wholes[i].id()] = reshape(state[i], wholes[i].dims());
  return made;
}

bool may_be_logits(const Instruction& instruction, int64_t block_rows) {
  if (instruction.op != "stablehlo.dot_general" || !instruction.lists[2].empty()) return false;
  const Value product = instruction.results[0];
  const Value weight = instruction.operands[1];
  if (weight.rank() != 2 || instruction.lists[1].size() != 1) return false;
  const int64_t words = product.size(-1);
  return words >= policy::kFewestBlockedWords && product.numel() / words >= 2 * block_rows;
}

// At most `most`, and a whole number of tiles that leaves no remainder if there is one.
int64_t block_size(int64_t rows, int64_t most) {
  constexpr int64_t kTile = 8;
  const int64_t fewest = (rows + most - 1) / most;
  for (int64_t trips = fewest; trips <= 2 * fewest; ++trips) {
    if (rows % (trips * kTile) == 0) return rows / trips;
  }
  return most;
}

}  // namespace

Values with_blocked_logits(Builder& builder, Values results, int64_t block_rows) {
  for (const Instruction* instruction : builder.function(results).body) {
    if (!may_be_logits(*instruction, block_rows)) continue;
    const Value product = instruction->results[0];
    for (int loop = 0; loop < 2; ++loop) {
      Logits logits(product, results);
      if (!logits.find_exits() || (loop == 0 && !logits.has_softmax())) break;
      const auto made =
          logits.in_blocks(block_size(product.numel() / product.size(-1), block_rows));
      if (made.empty()) break;
      results = builder.substitute(made, std::move(results));
    }
  }
  return results;
}

}  // namespace torch_tpu::hlo
