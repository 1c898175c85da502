// Writes a `cat` of any number of tensors as a tree of a few kinds of node. By itself it would be
// another program for each number.
#include <algorithm>

#include "base/policy.h"
#include "graph/pipeline.h"
#include "ops/translation.h"

namespace torch_tpu::graph {
namespace {

class CatTree {
 public:
  CatTree(Graph& graph, const Node& cat, int64_t axis, const ops::Target& target)
      : graph_(graph), cat_(cat), axis_(axis), target_(target) {}

  void build() {
    std::vector<Slot> level = cat_.operands;
    const bool alike = std::ranges::all_of(
        level, [&](Slot slot) { return graph_.type(slot) == graph_.type(level[0]); });
    const size_t width = alike ? policy::kCatWidth : 2;
    // Tensors of one shape are made up to a full node with repeats, which the root leaves out.
    const auto group = [&](size_t begin) {
      std::vector<Slot> slots;
      for (size_t i = begin; i < begin + width; ++i) {
        if (alike || i < level.size()) slots.push_back(level[std::min(i, level.size() - 1)]);
      }
      return slots;
    };
    while (level.size() > width) {
      std::vector<Slot> next;
      for (size_t i = 0; i < level.size(); i += width) next.push_back(joined(group(i)));
      level = std::move(next);
    }
    add(group(0), cat_.results[0]);
  }

 private:
  Slot joined(std::vector<Slot> operands) {
    if (operands.size() == 1) return operands[0];
    hlo::Type type = graph_.type(operands[0]);
    type.dims[axis_] = 0;
    for (Slot operand : operands) type.dims[axis_] += graph_.type(operand).dims[axis_];
    graph_.types.push_back(std::move(type));
    add(std::move(operands), graph_.types.size() - 1);
    return graph_.types.size() - 1;
  }

  void add(std::vector<Slot> operands, Slot result) {
    std::vector<hlo::Type> types;
    for (Slot operand : operands) types.push_back(graph_.type(operand));
    if (!last_ || last_->operands != types || last_->results[0] != graph_.type(result))
      last_ = operation(std::move(types), graph_.type(result).dims[axis_]);
    graph_.nodes.push_back({.operation = last_,
                            .operands = std::move(operands),
                            .results = {result},
                            .position = cat_.position,
                            .site = cat_.site,
                            .taped = cat_.taped,
                            .backward = cat_.backward});
  }

  std::shared_ptr<const ops::Operation> operation(std::vector<hlo::Type> types,
                                                  int64_t length) const {
    const auto made = std::make_shared<ops::Operation>();
    made->name = "torch_tpu::cat_prefix";
    made->arguments = {{.kind = ops::Argument::Kind::Ints, .ints = {axis_}}};
    made->operands = std::move(types);
    made->lower = [axis = axis_, length](ops::Op& op) {
      hlo::Values tensors;
      while (tensors.size() < op.operation().operands.size())
        tensors.push_back(op.tensor(tensors.size()));
      return hlo::Values{slice_in_dim(concatenate(tensors, axis), axis, 0, length)};
    };
    made->complete(target_);
    return made;
  }

  Graph& graph_;
  const Node& cat_;
  int64_t axis_;
  const ops::Target& target_;
  std::shared_ptr<const ops::Operation> last_;
};

// Unless it is no cat of several tensors, or also converts some or skips empty ones.
std::optional<int64_t> cat_axis(const ops::Operation& operation) {
  if (operation.operands.size() < 3 || operation.name != "aten::cat") return std::nullopt;
  const hlo::Type& result = operation.results[0];
  const auto is_plain = [&](const hlo::Type& type) {
    return type.dtype == result.dtype && type.numel() > 0;
  };
  if (!std::ranges::all_of(operation.operands, is_plain)) return std::nullopt;
  return std::ranges::mismatch(result.dims, operation.operands[0].dims).in1 - result.dims.begin();
}

}  // namespace

Pass narrow_cats(std::function<bool(int64_t)> changes, const ops::Target& target) {
  return {"narrow_cats", [changes = std::move(changes), &target](Graph graph) {
            for (Node& node : std::exchange(graph.nodes, {})) {
              const std::optional<int64_t> axis = cat_axis(*node.operation);
              if (axis && (node.operands.size() > policy::kMostPartNodes ||
                           changes(node.operation->results[0].dims[*axis]))) {
                CatTree(graph, node, *axis, target).build();
              } else {
                graph.nodes.push_back(std::move(node));
              }
            }
            return graph;
          }};
}

}  // namespace torch_tpu::graph
