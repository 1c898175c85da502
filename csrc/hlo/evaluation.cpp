#include "hlo/evaluation.h"

#include <algorithm>
#include <bit>
#include <list>
#include <unordered_map>

namespace torch_tpu::hlo {
namespace {

// Where each element of a result is among an operand's cells. One that is outside it is negative.
using Places = std::vector<int64_t>;
constexpr int64_t kOutside = -(int64_t{1} << 48);
// A computation that is run for one element at a time costs as much as this many cells.
constexpr int64_t kCallWork = 16;

// `offset(axis, i)` is what the coordinate i adds to a place.
Places places_in(const Dims& dims, const std::function<int64_t(size_t, int64_t)>& offset) {
  Places places{0};
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    Places steps, next;
    for (int64_t i = 0; i < dims[axis]; ++i) steps.push_back(offset(axis, i));
    next.reserve(places.size() * steps.size());
    for (int64_t place : places) {
      for (int64_t step : steps) next.push_back(place + step);
    }
    places = std::move(next);
  }
  return places;
}

Places strided(const Dims& dims, const Dims& strides) {
  return places_in(dims, [&](size_t axis, int64_t i) { return i * strides[axis]; });
}

Dims row_major(const Dims& dims) {
  Dims strides(dims.size(), 1);
  for (size_t i = dims.size(); i-- > 1;) strides[i - 1] = strides[i] * dims[i];
  return strides;
}

// The strides of a tensor of that rank, whose `axes` have the given ones and whose others have
// none.
Dims spread(size_t rank, const Dims& axes, const Dims& given) {
  Dims strides(rank);
  for (size_t i = 0; i < axes.size(); ++i) strides[axes[i]] = given[i];
  return strides;
}

Places block_at(const Dims& dims, const Dims& starts, const Dims& within) {
  const Dims strides = row_major(within);
  return places_in(dims,
                   [&](size_t axis, int64_t i) { return (starts[axis] + i) * strides[axis]; });
}

// The offset of coordinate i along an axis of `dims` that has been dilated.
int64_t dilated(int64_t i, int64_t dilation, const Dims& dims, size_t axis) {
  const bool is_inside = i >= 0 && i % dilation == 0 && i / dilation < dims[axis];
  return is_inside ? i / dilation * product(std::span(dims).subspan(axis + 1)) : kOutside;
}

Cells picked(const Cells& cells, Places places, int64_t fill = 0) {
  for (int64_t& place : places) place = place < 0 ? fill : cells[place];
  return places;
}

void put(Cells& cells, const Places& places, const Cells& values) {
  for (size_t i = 0; i < places.size(); ++i) cells[places[i]] = values[i];
}

class Evaluator {
 public:
  using Rule = void (*)(Evaluator&, const Instruction&);
  static const std::unordered_map<std::string_view, Rule>& rules();

  explicit Evaluator(const std::vector<bool>& needed) : needed_(needed), cells_(needed.size()) {}

  /// A computation on scalars is run for many `lanes` at once.
  std::vector<Cells> call(const Region& region, std::vector<Cells> arguments, size_t lanes) {
    for (size_t i = 0; i < arguments.size(); ++i) of(region.arguments[i]) = std::move(arguments[i]);
    for (const Instruction* instruction : region.body) {
      if (!instruction->among(needed_)) continue;
      if (!instruction->elementwise) {
        rules().at(instruction->op)(*this, *instruction);
        continue;
      }
      std::vector<const Cells*> operands;
      for (Value operand : instruction->operands) operands.push_back(&of(operand));
      const Value result = instruction->results[0];
      of(result) = apply(*instruction, operands, lanes * result.numel());
    }
    std::vector<Cells> results;
    for (Value result : region.results) {
      Cells& cells = results.emplace_back(of(result));
      if (cells.size() == 1) cells.resize(lanes, int64_t{cells[0]});
    }
    return results;
  }

 private:
  Cells& of(Value value) { return cells_[value.id()]; }

  // `offset` is as for places_in, and is also given the operand's strides.
  void move(const Instruction& op, const auto& offset, int64_t fill = 0) {
    const Dims strides = row_major(op.operands[0].dims());
    const auto with_strides = [&](size_t axis, int64_t i) { return offset(axis, i, strides); };
    of(op.results[0]) =
        picked(of(op.operands[0]), places_in(op.results[0].dims(), with_strides), fill);
  }

  int64_t index(Value indices, size_t i) {
    const int64_t cell = of(indices)[i];
    return cell < 0 && !is_signed(indices.dtype()) ? INT64_MAX : cell;
  }

  Places dynamic_block(const Instruction& op, const Dims& sizes) {
    const Dims& dims = op.operands[0].dims();
    Dims starts;
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      const int64_t start = index(op.operands[op.operands.size() - dims.size() + axis], 0);
      starts.push_back(std::clamp<int64_t>(start, 0, dims[axis] - sizes[axis]));
    }
    return block_at(sizes, starts, dims);
  }

  // `places` has a row for each term. Rows are combined in pairs, which keeps a sum accurate.
  void fold(const Instruction& op, const Places& places) {
    const size_t inputs = op.results.size(), width = op.results[0].numel();
    std::vector<Cells> rows;
    for (size_t i = 0; i < inputs; ++i) {
      const int64_t init = of(op.operands[inputs + i])[0];
      rows.push_back(picked(of(op.operands[i]), places, init));
      rows.back().insert(rows.back().end(), width, init);
    }
    while (rows[0].size() > width) {
      const auto half = static_cast<ptrdiff_t>(rows[0].size() / width / 2 * width);
      std::vector<Cells> pairs;
      for (const Cells& cells : rows) pairs.emplace_back(cells.begin(), cells.begin() + half);
      for (const Cells& cells : rows) pairs.emplace_back(cells.end() - half, cells.end());
      const std::vector<Cells> combined = call(op.regions[0], std::move(pairs), half);
      for (size_t i = 0; i < inputs; ++i) {
        rows[i].resize(rows[i].size() - half);
        std::ranges::copy(combined[i], rows[i].begin());
      }
    }
    for (size_t i = 0; i < inputs; ++i) of(op.results[i]) = std::move(rows[i]);
  }

  static Places axes_first(const Dims& dims, const Dims& axes) {
    const Dims order = concat(axes, other_axes(std::ssize(dims), axes));
    return strided(take(dims, order), take(row_major(dims), order));
  }

  void reduce_window(const Instruction& op) {
    const Dims &dims = op.operands[0].dims(), &counts = op.results[0].dims();
    const size_t rank = dims.size();
    Dims merged, split, window_axes;
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t size = op.amounts[(2 * rank) + axis];
      window_axes.push_back(std::ssize(split));
      split.insert(split.end(), {size, counts[axis]});
      merged.push_back(size * counts[axis]);
    }
    const Places places = places_in(merged, [&](size_t axis, int64_t i) {
      const int64_t along = (i % counts[axis] * op.lists[0][axis]) +
                            (i / counts[axis] * op.lists[2][axis]) - op.amounts[axis];
      return dilated(along, op.lists[1][axis], dims, axis);
    });
    fold(op, picked(places, axes_first(split, window_axes)));
  }

  // A gather clamps its indices, and a scatter leaves out those that are out of range.
  Places addressed(const Instruction& op, const Dims& picked_dims, bool clamps) {
    const Dims &dims = op.operands[0].dims(), strides = row_major(dims);
    const Dims &indexed = op.lists[0], &window = op.lists[1], &batching = op.lists[2];
    const Value indices = op.operands[1];
    const Dims batch = take(indices.dims(), range(indices.rank() - 1));
    Places starts = strided(batch, spread(batch.size(), op.lists[3], take(strides, batching)));
    for (size_t i = 0; i < starts.size() * indexed.size(); ++i) {
      const int64_t axis = indexed[i % indexed.size()], given = index(indices, i);
      const int64_t clamped = std::max<int64_t>(std::min(given, dims[axis] - 1), 0);
      const bool is_inside = clamps || (given >= 0 && given < dims[axis]);
      starts[i / indexed.size()] += is_inside ? clamped * strides[axis] : kOutside;
    }
    const auto rank = std::ssize(picked_dims);
    const Dims whole = other_axes(std::ssize(dims), concat(indexed, batching));
    Places places = strided(picked_dims, spread(rank, window, take(strides, whole)));
    const Places rows =
        strided(picked_dims, spread(rank, other_axes(rank, window), row_major(batch)));
    for (size_t i = 0; i < places.size(); ++i) places[i] += starts[rows[i]];
    return places;
  }

  void scatter(const Instruction& op) {
    const Places places = addressed(op, op.operands[2].dims(), false);
    Cells& result = of(op.results[0]) = of(op.operands[0]);
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] < 0) continue;
      int64_t& cell = result[places[i]];
      cell = call(op.regions[0], {{cell}, {of(op.operands[2])[i]}}, 1)[0][0];
    }
  }

  void sort(const Instruction& op) {
    const Dims& dims = op.operands[0].dims();
    const Places places = axes_first(dims, other_axes(std::ssize(dims), op.axes));
    Places sorted = places;
    const auto is_before = [&](int64_t left, int64_t right) {
      std::vector<Cells> pairs;
      for (Value input : op.operands)
        pairs.insert(pairs.end(), {{of(input)[left]}, {of(input)[right]}});
      return call(op.regions[0], std::move(pairs), 1)[0][0] != 0;
    };
    for (auto row = sorted.begin(); row != sorted.end();) {
      std::list<int64_t> line(row, row + dims[op.axes[0]]);
      line.sort(is_before);  // it is stable
      row = std::ranges::copy(line, row).out;
    }
    for (size_t i = 0; i < op.results.size(); ++i)
      put(of(op.results[i]) = of(op.operands[i]), places, picked(of(op.operands[i]), sorted));
  }

  void concatenate(const Instruction& op) {
    const Dims& dims = op.results[0].dims();
    Cells& result = of(op.results[0]) = Cells(product(dims));
    Dims starts(dims.size());
    for (Value part : op.operands) {
      put(result, block_at(part.dims(), starts, dims), of(part));
      starts[op.axes[0]] += part.size(op.axes[0]);
    }
  }

  const std::vector<bool>& needed_;
  std::vector<Cells> cells_;  // by a value's id
};

const std::unordered_map<std::string_view, Evaluator::Rule>& Evaluator::rules() {
  using Op = const Instruction&;
  constexpr Rule kForward = [](Evaluator& e, Op op) {
    for (size_t i = 0; i < op.results.size(); ++i) e.of(op.results[i]) = e.of(op.operands[i]);
  };
  static const std::unordered_map<std::string_view, Rule> all{
      {"stablehlo.reshape", kForward},
      {"stablehlo.optimization_barrier", kForward},
      {"stablehlo.constant",
       [](Evaluator& e, Op op) { e.of(op.results[0]) = concat(op.amounts, op.entries); }},
      {"stablehlo.iota",
       [](Evaluator& e, Op op) {
         const Type& type = op.results[0].type();
         e.of(op.results[0]) = converted(strided(type.dims, spread(type.rank(), op.axes, {1})),
                                         DType::I64, type.dtype);
       }},
      {"stablehlo.transpose",
       [](Evaluator& e, Op op) {
         e.of(op.results[0]) =
             picked(e.of(op.operands[0]), axes_first(op.operands[0].dims(), op.axes));
       }},
      {"stablehlo.broadcast_in_dim",
       [](Evaluator& e, Op op) {
         const Dims &from = op.operands[0].dims(), &to = op.results[0].dims();
         Dims strides = row_major(from);
         for (size_t i = 0; i < from.size(); ++i) strides[i] *= from[i] == 1 ? 0 : 1;
         e.of(op.results[0]) =
             picked(e.of(op.operands[0]), strided(to, spread(to.size(), op.axes, strides)));
       }},
      // One of the packed scalars has its start and its stride in a list, since no size moves it.
      {"stablehlo.slice",
       [](Evaluator& e, Op op) {
         const Dims& amounts = op.lists.empty() ? op.amounts : op.lists[0];
         e.move(op, [&](size_t axis, int64_t i, const Dims& strides) {
           return (amounts[axis] + (i * amounts[strides.size() + axis])) * strides[axis];
         });
       }},
      {"stablehlo.reverse",
       [](Evaluator& e, Op op) {
         e.move(op, [&](int64_t axis, int64_t i, const Dims& strides) {
           return (contains(op.axes, axis) ? op.results[0].size(axis) - 1 - i : i) * strides[axis];
         });
       }},
      {"stablehlo.pad",
       [](Evaluator& e, Op op) {
         const Dims& dims = op.operands[0].dims();
         const auto offset = [&](size_t axis, int64_t i, const Dims& /*strides*/) {
           return dilated(i - op.amounts[axis], op.amounts[(2 * dims.size()) + axis] + 1, dims,
                          axis);
         };
         e.move(op, offset, e.of(op.operands[1])[0]);
       }},
      {"stablehlo.dynamic_slice",
       [](Evaluator& e, Op op) {
         e.of(op.results[0]) = picked(e.of(op.operands[0]), e.dynamic_block(op, op.amounts));
       }},
      {"stablehlo.dynamic_update_slice",
       [](Evaluator& e, Op op) {
         put(e.of(op.results[0]) = e.of(op.operands[0]), e.dynamic_block(op, op.operands[1].dims()),
             e.of(op.operands[1]));
       }},
      {"stablehlo.concatenate", [](Evaluator& e, Op op) { e.concatenate(op); }},
      {"stablehlo.reduce",
       [](Evaluator& e, Op op) { e.fold(op, axes_first(op.operands[0].dims(), op.axes)); }},
      {"stablehlo.reduce_window", [](Evaluator& e, Op op) { e.reduce_window(op); }},
      {"stablehlo.gather",
       [](Evaluator& e, Op op) {
         e.of(op.results[0]) =
             picked(e.of(op.operands[0]), e.addressed(op, op.results[0].dims(), true));
       }},
      {"stablehlo.scatter", [](Evaluator& e, Op op) { e.scatter(op); }},
      {"stablehlo.sort", [](Evaluator& e, Op op) { e.sort(op); }},
  };
  return all;
}

// How often its computation is run.
int64_t calls_of(const Instruction& op) {
  const Value first = op.operands[0];
  if (op.op == "stablehlo.reduce") return first.numel() + op.results[0].numel();
  if (op.op == "stablehlo.scatter") return kCallWork * op.operands[2].numel();
  if (op.op == "stablehlo.sort")
    return kCallWork * first.numel() * std::bit_width<uint64_t>(first.size(op.axes[0]));
  const int64_t window = product(std::span(op.amounts).last(first.rank()));
  return std::min<int64_t>(window, INT32_MAX) * (op.results[0].numel() + 1);
}

bool is_known(const Instruction& op, bool in_function) {
  if (!std::ranges::all_of(op.results, has_cells, &Value::dtype)) return false;
  if (op.elementwise) return can_apply(op);
  if (op.op == "stablehlo.constant") return !op.amounts.empty() || !op.entries.empty();
  return in_function && Evaluator::rules().contains(op.op);
}

}  // namespace

Evaluation::Evaluation(const Builder& builder, const Values& results)
    : function_(builder.function(results)), needed_(builder.needed(results)) {}

std::optional<int64_t> Evaluation::work_of(const Region& region, bool is_function) const {
  if (!std::ranges::all_of(region.arguments, has_cells, &Value::dtype)) return std::nullopt;
  int64_t work = 0;
  for (const Instruction* op : region.body) {
    if (!op->among(needed_)) continue;
    if (!is_known(*op, is_function)) return std::nullopt;
    for (Value result : op->results) work += result.numel();
    if (op->regions.empty()) continue;
    const std::optional<int64_t> each = work_of(op->regions[0], false);
    if (!each) return std::nullopt;
    work += (*each + 1) * calls_of(*op);
  }
  return work;
}

std::vector<Cells> Evaluation::run(std::vector<Cells> arguments) const {
  return Evaluator(needed_).call(function_, std::move(arguments), 1);
}

}  // namespace torch_tpu::hlo
