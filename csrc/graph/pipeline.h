// The passes that each graph goes through before it is lowered, and their dumps.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "graph/graph.h"

namespace torch_tpu::graph {

/// A pass keeps the inputs, the scalars, and the outputs' values. It cannot know the scalars'
/// values, and its result is cached for later graphs whose nodes have other sites, positions and
/// flags.
struct Pass {
  std::string name;
  std::function<Graph(Graph)> run;  // it is given a copy of its own

  /// Unless `dump_dir` is empty, it also writes the graph there before and after.
  Graph operator()(Graph graph, const std::string& dump_dir) const;
};

/// In the order in which they run.
std::multimap<int, Pass>& passes();

Graph run_passes(Graph graph, const std::string& dump_dir);

/// Has `function` run after the passes of a lower `order`.
#define PASS(order, function)                         \
  [[maybe_unused]] const auto registered_##function = \
      passes().emplace(order, Pass{#function, function})

/// Sets `starts_part` on both sides of the nodes at these positions, unless the rest is too little
/// to be worth more programs. Only padding finds such nodes, so it is not among `passes`.
Pass split_around(std::set<size_t> positions);

/// Rewrites each `cat` that is very wide, or whose length `changes`, with nodes of a fixed number
/// of operands. It is for graphs that are launched in parts.
Pass narrow_cats(std::function<bool(int64_t)> changes, const ops::Target& target);

/// Writes a file of TORCH_TPU_DUMP_DIR, and makes that folder if need be.
void write_dump(const std::filesystem::path& path, const std::string& text);

}  // namespace torch_tpu::graph
