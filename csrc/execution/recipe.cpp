#include "execution/recipe.h"

#include <algorithm>

#include "base/interruption.h"
#include "execution/repadding.h"
#include "runtime/memory_pressure.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {
namespace {

using RecipeRef = std::shared_ptr<Recipe>;

RecipeRef recipe_for(const Node& node, size_t result, const std::vector<RecipeRef>& operands) {
  const ops::Operation& operation = *node.operation;
  Recipe recipe{.type = operation.results[result], .result = result};
  int64_t bytes = recipe.type.bytes();
  for (const Array* operand : node.operands) bytes += operand->type->bytes();
  if (operation.peers || operation.offloads || operation.reloads ||
      bytes > policy::kMostRecipeBytes)
    return nullptr;

  recipe.work_bytes = std::max<int64_t>(bytes, policy::kLeastOpBytes * operation.weight);
  for (const RecipeRef& operand : operands) {
    recipe.is_exact &= operand && operand->is_exact;
    if (!operand) continue;
    recipe.work_bytes = std::min(recipe.work_bytes + operand->work_bytes, policy::kMostRecipeBytes);
    recipe.depth = std::max(recipe.depth, operand->depth + 1);
  }
  const bool is_arithmetic = is_inexact(recipe.type.dtype) || operation.is_captured;
  if (is_arithmetic && (!recipe.is_exact || recipe.work_bytes > policy::kMostArithmeticBytes))
    return nullptr;
  if (recipe.depth > policy::kDeepestRecipe) return nullptr;

  recipe.operation = node.operation;
  recipe.operands = operands;
  for (const Scalar& scalar : node.scalars) recipe.scalars.push_back(scalar.value);
  return std::make_shared<Recipe>(std::move(recipe));
}

void copy_source(Recipe& recipe) {
  const Uninterrupted holding_the_lock;
  std::vector<std::byte> bytes(recipe.type.bytes());
  read(*recipe.source.get(), bytes);
  recipe.bytes = std::move(bytes);
  recipe.source = {};
}

graph::Graph graph_of(const Recipe& recipe) {
  const ops::Operation& operation = *recipe.operation;
  graph::Graph graph{.types = operation.results,
                     .outputs = {static_cast<graph::Slot>(recipe.result)},
                     .scalar_count = static_cast<uint32_t>(recipe.scalars.size())};
  graph::Node& node = graph.nodes.emplace_back(recipe.operation);
  for (const hlo::Type& type : operation.operands) {
    node.operands.push_back(graph::kInput | graph.inputs.size());
    graph.inputs.push_back({type});
  }
  for (uint32_t i = 0; i < graph.types.size(); ++i) node.results.push_back(i);
  for (uint32_t i = 0; i < graph.scalar_count; ++i) node.scalars.push_back(i);
  return graph;
}

}  // namespace

Recipes::Recipes(std::span<Node* const> nodes) {
  for (const Node* node : nodes) {
    std::vector<RecipeRef> operands;
    for (Array* operand : node->operands) operands.push_back(of(*operand));
    for (size_t i = 0; i < node->results.size(); ++i) {
      if (node->results[i] != nullptr) known_[node->results[i]] = recipe_for(*node, i, operands);
    }
  }
}

RecipeRef Recipes::of(Array& array) {
  if (array.recipe) return array.recipe;
  RecipeRef& recipe = known_[&array];
  if (!recipe && array.buffer && array.type->bytes() <= policy::kMostRecipeBytes)
    recipe = std::make_shared<Recipe>(Recipe{.type = *array.type, .source = ArrayRef(&array)});
  return recipe;
}

void Recipes::copy_sources() && {
  std::vector<std::weak_ptr<Recipe>> sourced;
  for (const auto& [array, recipe] : std::exchange(known_, {})) {
    if (recipe && recipe->source) sourced.push_back(recipe);
  }
  for (const std::weak_ptr<Recipe>& each : sourced) {
    if (const RecipeRef recipe = each.lock()) copy_source(*recipe);
  }
}

ArrayRef Evaluator::value(Recipe& recipe, int device) {
  const Uninterrupted holding_the_lock;
  const pjrt::HostData data = pjrt::HostData::of(bytes(recipe, device));
  return ArrayRef::of(recipe.type, upload_with_room(device, recipe.type, data));
}

const std::vector<std::byte>& Evaluator::bytes(Recipe& recipe, int device) {
  if (recipe.source) copy_source(recipe);
  if (!recipe.operation) return recipe.bytes;

  std::vector<pjrt::Buffer> buffers;
  for (const RecipeRef& operand : recipe.operands) {
    if (operand) bytes(*operand, device);
  }
  for (size_t i = 0; i < recipe.operands.size(); ++i) {
    const hlo::Type& type = recipe.operation->operands[i];
    const RecipeRef& operand = recipe.operands[i];
    buffers.push_back(upload_with_room(
        device, type,
        pjrt::HostData::of(operand ? operand->bytes : std::vector<std::byte>(type.bytes()))));
  }
  const Compiled code = compiled(recipe);
  std::vector<PJRT_Buffer*> arguments;
  for (const pjrt::Buffer& buffer : buffers) arguments.push_back(buffer.get());
  ScalarBuffer scalars;
  if (!code.packing.uses().empty())
    arguments.push_back(scalars.on(device, code.packing.pack(recipe.scalars)));

  const auto launched = code.program->executable.launch(Runtime::get().device(device).handle,
                                                        arguments, {}, code.results);
  std::vector<std::byte> result(recipe.type.bytes());
  launched.outputs[0].read(result);
  recipe = {.type = recipe.type, .is_exact = recipe.is_exact, .bytes = std::move(result)};
  return recipe.bytes;
}

Evaluator::Compiled Evaluator::compiled(const Recipe& recipe) {
  Compiled& code = programs_[Digest(recipe.operation->digest).add(recipe.result)];
  if (!code.program) {
    const Runtime& runtime = Runtime::get();
    graph::Lowered lowered(graph_of(recipe), runtime.target());
    const Code text(lowered.translation, lowered.results, lowered.donations, ops::Mesh{},
                    Purpose::Run);
    code = {runtime.compiler().compile(text.source), lowered.translation.packing(),
            lowered.results.size()};
  }
  return code;
}

}  // namespace torch_tpu::execution
