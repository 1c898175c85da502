// Ops between the replicas of a program.
#include "base/error.h"
#include "hlo/attributes.h"
#include "hlo/ops.h"
#include "hlo/slicing.h"

namespace torch_tpu::hlo {
namespace {

std::string attribute(const ReplicaGroups& groups) {
  std::string rows;
  for (const Dims& group : groups) rows += str(rows.empty() ? "" : ", ", group);
  return str("replica_groups = dense<[", rows, "]> : tensor<", groups.size(), 'x',
             groups.at(0).size(), "xi64>");
}

Value reduction(std::string_view op, Value x, Type result, std::string attributes,
                const Combiner& combine) {
  const Type scalar{x.dtype(), {}};
  Region body = x.builder().region(
      {scalar, scalar}, [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; });
  return x.builder().emit({.op = op,
                           .operands = {x},
                           .attributes = std::move(attributes),
                           .regions = {std::move(body)}},
                          {std::move(result)})[0];
}

void check_divides(std::string_view op, Value x, int64_t replicas) {
  require(x.size(0) % replicas == 0, op, ": ", x.dims(), " does not divide among ", replicas);
}

}  // namespace

Value replica_id(Builder& builder) {
  return builder.emit("stablehlo.replica_id", {}, {DType::U32, {}});
}

Value all_reduce(Value x, const ReplicaGroups& groups, const Combiner& combine) {
  return reduction("stablehlo.all_reduce", x, x.type(), attribute(groups), combine);
}

Value all_gather(Value x, const ReplicaGroups& groups) {
  Type all = x.type();
  all.dims.at(0) *= std::ssize(groups.at(0));
  return x.builder().emit("stablehlo.all_gather", {x}, all,
                          "all_gather_dim = 0 : i64, " + attribute(groups));
}

Value reduce_scatter(Value x, const ReplicaGroups& groups, const Combiner& combine) {
  const int64_t replicas = std::ssize(groups.at(0));
  check_divides("reduce_scatter", x, replicas);
  Type part = x.type();
  part.dims[0] /= replicas;
  return reduction("stablehlo.reduce_scatter", x, part,
                   "scatter_dimension = 0 : i64, " + attribute(groups), combine);
}

Value along(const Instruction& collective, Value x, int64_t axis) {
  Dims dims = x.dims();
  dims[axis] = dims[axis] * collective.results[0].numel() / collective.operands[0].numel();
  Instruction turned = collective;
  turned.attributes.replace(turned.attributes.find('0'), 1, str(axis));  // the axis comes first
  return emit_like(turned, {x}, {dims})[0];
}

Value all_to_all(Value x, const ReplicaGroups& groups) {
  const int64_t replicas = std::ssize(groups.at(0));
  check_divides("all_to_all", x, replicas);
  return x.builder().emit(
      "stablehlo.all_to_all", {x}, x.type(),
      str("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = ", replicas,
          " : i64, ", attribute(groups)));
}

}  // namespace torch_tpu::hlo
