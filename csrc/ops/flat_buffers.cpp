#include "ops/flat_buffers.h"

#include <algorithm>

#include "base/policy.h"
#include "hlo/uses.h"
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

using Instructions = hlo::Uses::Instructions;

bool is_large(Value whole) { return whole.type().bytes() >= policy::kLargeWeightBytes; }

// The axis that the first one goes to, if the transpose leaves all others in their order.
std::optional<int64_t> place_of_ranks(const Dims& permutation) {
  Dims others = permutation;
  std::erase(others, 0);
  const int64_t place = std::ranges::find(permutation, 0) - permutation.begin();
  if (!std::ranges::is_sorted(others) || place + 1 == std::ssize(permutation)) return std::nullopt;
  return place;
}

// `dims` with the ranks' axis merged into the next, or with `ranks` as 1, that of one shard.
Dims merged(Dims dims, int64_t place, int64_t ranks) {
  dims.erase(dims.begin() + place);
  dims[place] *= ranks;
  return dims;
}

class Rewriter {
 public:
  Rewriter(Translation& translation, const Values& results)
      : translation_(translation), builder_(translation.builder()), uses_(builder_, results) {}

  std::map<uint32_t, Value> replacements() && {
    for (const Instruction* instruction : uses_.body()) {
      const bool gathers = instruction->op == "stablehlo.all_gather";
      if (!gathers && instruction->op != "stablehlo.reduce_scatter") continue;
      if (instruction->results[0].rank() != 1 || instruction->results[0].numel() == 0) continue;
      builder_.set_location(builder_.location_of(*instruction));
      gathers ? split_gather(*instruction) : split_scatter(*instruction);
    }
    return std::move(made_);
  }

 private:
  // The slices of a gathered buffer, seen as a row for each rank, by their first column and width.
  using Columns = std::map<std::pair<int64_t, int64_t>, Values>;

  std::optional<Columns> columns_read(Value all, int64_t ranks,
                                      std::vector<uint32_t>& scalars) const {
    Columns columns;
    for (const Instruction* rows : uses_.of(all)) {
      if (rows->op != "stablehlo.reshape") return std::nullopt;
      if (rows->results[0].dims() != Dims{ranks, all.numel() / ranks}) return std::nullopt;
      for (const Instruction* part : uses_.of(rows->results[0])) {
        std::optional<int64_t> start;
        if (part->op == "stablehlo.slice" && part->amounts[3] == 1) start = part->amounts[1];
        if (part->op == "stablehlo.dynamic_slice") {
          if (const auto known = translation_.known_scalar(part->operands[2])) {
            scalars.push_back(known->first);
            start = known->second.integer;
          }
        }
        if (!start || part->results[0].size(0) != ranks) return std::nullopt;
        columns[{*start, part->results[0].size(1)}].push_back(part->results[0]);
      }
    }
    int64_t end = 0;
    for (const auto& [column, parts] : columns) {
      if (std::exchange(end, column.first + column.second) > column.first) return std::nullopt;
    }
    return end <= all.numel() / ranks ? std::optional(columns) : std::nullopt;
  }

  // That in which it is used, if each rank has whole rows of that.
  Dims shape_of(Value part) const {
    for (const Instruction* user : uses_.of(part)) {
      if (user->op == "stablehlo.reshape" && user->results[0].size(0) % part.size(0) == 0)
        return user->results[0].dims();
    }
    return {part.numel()};
  }

  void replace_with_its_reshapes(Value old, Value now) {
    made_[old.id()] = reshape(now, old.dims());
    for (const Instruction* user : uses_.of(old)) {
      if (user->op == "stablehlo.reshape")
        made_[user->results[0].id()] = reshape(now, user->results[0].dims());
    }
  }

  // A weight that is sharded along a later axis has its ranks' parts moved there.
  bool gather_along_its_axis(const Instruction& gather, Value shard, Value part) {
    const int64_t ranks = part.size(0);
    const Instructions& users = uses_.of(part);
    if (users.size() != 1 || users[0]->op != "stablehlo.reshape") return false;
    const Value stacked = users[0]->results[0];
    const Instructions& moves = uses_.of(stacked);
    if (stacked.size(0) != ranks || moves.size() != 1 || moves[0]->op != "stablehlo.transpose")
      return false;
    const std::optional<int64_t> axis = place_of_ranks(moves[0]->axes);
    if (!axis) return false;
    const Value moved = moves[0]->results[0];
    replace_with_its_reshapes(moved,
                              along(gather, reshape(shard, merged(moved.dims(), *axis, 1)), *axis));
    return true;
  }

  // A gradient that was cut into a row for each rank, and the axis along which it was.
  std::pair<Value, int64_t> uncut(Value rows) const {
    const int64_t ranks = rows.size(0);
    const Instruction* reshaping = builder_.made_by(rows, "stablehlo.reshape");
    if (reshaping == nullptr || reshaping->operands[0].size(0) % ranks != 0)
      return {flatten(rows), 0};
    const Value whole = reshaping->operands[0];
    const Instruction* move = builder_.made_by(whole, "stablehlo.transpose");
    if (move == nullptr || whole.size(0) != ranks) return {whole, 0};
    Dims inverse(move->axes.size());
    for (int64_t i = 0; i < whole.rank(); ++i) inverse[move->axes[i]] = i;
    const std::optional<int64_t> axis = place_of_ranks(inverse);
    if (!axis) return {whole, 0};
    return {reshape(move->operands[0], merged(move->operands[0].dims(), *axis, ranks)), *axis};
  }

  void split_gather(const Instruction& gather) {
    const Value own = gather.operands[0];
    const int64_t ranks = gather.results[0].numel() / own.numel();
    std::vector<uint32_t> scalars;
    const std::optional<Columns> columns = columns_read(gather.results[0], ranks, scalars);
    if (!columns || std::ranges::none_of(*columns, [](auto& x) { return is_large(x.second[0]); }))
      return;
    for (uint32_t index : scalars) translation_.assume_scalar(index);
    Values small;
    for (const auto& [column, parts] : *columns) {
      const Value shard = slice_in_dim(own, 0, column.first, column.first + column.second);
      if (!is_large(parts[0])) {
        small.push_back(shard);
        continue;
      }
      if (parts.size() == 1 && gather_along_its_axis(gather, shard, parts[0])) continue;
      Dims dims = shape_of(parts[0]);
      dims[0] /= ranks;
      const Value whole = along(gather, reshape(shard, dims), 0);
      for (Value part : parts) replace_with_its_reshapes(part, whole);
    }
    if (small.empty()) return;
    const Value joined = concatenate(small, 0);
    const Value rows = reshape(along(gather, joined, 0), {ranks, joined.numel()});
    int64_t start = 0;
    for (const auto& [column, parts] : *columns) {
      if (is_large(parts[0])) continue;
      for (Value part : parts)
        made_[part.id()] = slice_in_dim(rows, 1, start, start + column.second);
      start += column.second;
    }
  }

  void split_scatter(const Instruction& scatter) {
    const int64_t ranks = scatter.operands[0].numel() / scatter.results[0].numel();
    std::vector<DType> conversions;
    const Instruction* joining = builder_.maker(scatter.operands[0]);
    while (joining != nullptr &&
           (joining->op == "stablehlo.reshape" || joining->op == "stablehlo.convert")) {
      conversions.insert(conversions.begin(), joining->results[0].dtype());
      joining = builder_.maker(joining->operands[0]);
    }
    if (joining == nullptr || joining->op != "stablehlo.concatenate" ||
        joining->results[0].dims() != Dims{ranks, scatter.results[0].numel()} ||
        joining->axes != Dims{1} || std::ranges::none_of(joining->operands, is_large)) {
      return;
    }
    const auto scattered = [&](Value x, int64_t axis) {
      for (DType dtype : conversions) x = convert(x, dtype);
      return flatten(along(scatter, x, axis));
    };
    Values small, shards;
    std::ranges::remove_copy_if(joining->operands, std::back_inserter(small), is_large);
    const Value rest = small.empty() ? Value{} : scattered(flatten(concatenate(small, 1)), 0);
    int64_t start = 0;
    for (Value part : joining->operands) {
      if (!is_large(part)) {
        shards.push_back(slice_in_dim(rest, 0, start, start + part.size(1)));
        start += part.size(1);
        continue;
      }
      shards.push_back(std::apply(scattered, uncut(part)));
    }
    made_[scatter.results[0].id()] = concatenate(shards, 0);
  }

  Translation& translation_;
  Builder& builder_;
  hlo::Uses uses_;
  std::map<uint32_t, Value> made_;
};

}  // namespace

Values without_flat_buffers(Translation& translation, Values results) {
  const std::map<uint32_t, Value> made = Rewriter(translation, results).replacements();
  return made.empty() ? results : translation.builder().substitute(made, std::move(results));
}

}  // namespace torch_tpu::ops
