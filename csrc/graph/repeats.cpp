// Repeats are found by byte-pair encoding: the commonest pair of neighbours becomes one run, again
// and again.
#include "graph/repeats.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::graph {
namespace {

struct Tile {
  size_t begin, end;
  bool joins;
  std::optional<Digest> with_next;  // if the two may become one
};

class Tiling {
 public:
  Tiling(const Graph& graph, const std::function<bool(const ops::Operation&)>& may_join)
      : run(graph) {
    for (size_t i = 0; i < graph.nodes.size(); ++i)
      tiles.push_back({i, i + 1, may_join(*graph.nodes[i].operation)});
    for (size_t i = 0; i < tiles.size(); ++i) pair_up(i);
  }

  /// Calls `visit` with each pair's digest. Of three equal tiles in a row, only two are a pair.
  void for_each_pair(const auto& visit) const {
    std::optional<Digest> last;
    for (const Tile& tile : tiles) {
      last = tile.with_next == last ? std::nullopt : tile.with_next;
      if (last) visit(*last);
    }
  }

  void join(const Digest& pair) {
    std::vector<size_t> joined;
    size_t kept = 0;
    for (size_t i = 0; i < tiles.size(); ++i, ++kept) {
      tiles[kept] = tiles[i];
      if (tiles[i].with_next != pair) continue;
      tiles[kept].end = tiles[++i].end;
      joined.push_back(kept);
    }
    tiles.resize(kept);
    for (size_t i : joined) {
      if (i > 0) pair_up(i - 1);
      pair_up(i);
    }
  }

  Run run;
  std::vector<Tile> tiles;

 private:
  void pair_up(size_t i) {
    Tile& tile = tiles[i];
    tile.with_next.reset();
    if (i + 1 < tiles.size() && tile.joins && tiles[i + 1].joins &&
        tiles[i + 1].end - tile.begin <= policy::kMostPartNodes) {
      tile.with_next = run.cover(tile.begin, tiles[i + 1].end);
    }
  }
};

// Of equals, the first to get there wins, so that the result does not depend on a hash.
std::optional<Digest> commonest_pair(const std::vector<Tiling>& tilings, size_t fewest) {
  std::unordered_map<Digest, size_t, Digest::Hash> counts;
  std::optional<Digest> best;
  for (const Tiling& tiling : tilings) {
    tiling.for_each_pair([&](const Digest& pair) {
      if (++counts[pair] < fewest) return;
      best = pair;
      fewest = counts[pair] + 1;
    });
  }
  return best;
}

}  // namespace

Run::Run(const Graph& graph) : graph_(graph), marks_(graph.inputs.size() + graph.types.size()) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (Slot operand : graph.nodes[i].operands) marks_[index(operand)].used_until = i + 1;
  }
  for (Slot output : graph.outputs) marks_[index(output)].used_until = SIZE_MAX;
}

void Run::restart(size_t begin) {
  ++run_;
  begin_ = end_ = begin;
  digest_ = {};
  inputs_.clear();
  results_.clear();
}

const Digest& Run::extend() {
  const auto enter = [&](Slot slot, std::vector<Slot>& list, Slot kind) {
    Mark& mark = marks_[index(slot)];
    if (std::exchange(mark.run, run_) != run_ || end_ == begin_ + 1) {
      mark.local = kind | list.size();
      list.push_back(slot);
    }
    return mark.local;
  };
  const Node& node = graph_.nodes[end_++];
  digest_.add(node.operation->digest);
  for (Slot operand : node.operands) digest_.add(enter(operand, inputs_, kInput));
  for (Slot result : node.results) enter(result, results_, 0);
  return digest_;
}

const Digest& Run::cover(size_t begin, size_t end) {
  restart(begin);
  while (end_ < end) extend();
  return digest_;
}

std::vector<Slot> Run::needed() const {
  std::vector<Slot> places;
  for (Slot place = 0; place < results_.size(); ++place) {
    if (marks_[index(results_[place])].used_until > end_) places.push_back(place);
  }
  return places;
}

Graph Run::graph(std::vector<Slot> outputs) const {
  Graph part{.outputs = std::move(outputs)};
  for (Slot input : inputs_) part.inputs.push_back({graph_.type(input)});
  for (Slot result : results_) part.types.push_back(graph_.type(result));
  for (size_t i = begin_; i < end_; ++i) {
    Node& node = part.nodes.emplace_back(graph_.nodes[i]);
    node.recomputed = false;  // nothing is merged across launches, so it needs no barrier
    for (auto* slots : {&node.operands, &node.results}) {
      for (Slot& slot : *slots) slot = marks_[index(slot)].local;
    }
    if (i == begin_) std::iota(node.operands.begin(), node.operands.end(), kInput);
    for (uint32_t& scalar : node.scalars) scalar = part.scalar_count++;
  }
  return part;
}

std::vector<Graph> find_repeats(std::span<const Graph* const> samples, size_t fewest,
                                const std::function<bool(const ops::Operation&)>& may_join) {
  std::vector<Tiling> tilings;
  for (const Graph* sample : samples) tilings.emplace_back(*sample, may_join);
  while (const std::optional<Digest> pair = commonest_pair(tilings, fewest)) {
    for (Tiling& tiling : tilings) tiling.join(*pair);
  }

  struct Repeat {
    Graph graph;
    std::set<Slot> outputs;
    size_t count = 0;
  };
  std::vector<Repeat> repeats;
  std::unordered_map<Digest, size_t, Digest::Hash> places;
  for (auto& [run, tiles] : tilings) {
    for (const Tile& tile : tiles) {
      if (tile.end - tile.begin == 1) continue;
      const auto [place, is_new] = places.emplace(run.cover(tile.begin, tile.end), repeats.size());
      if (is_new) repeats.push_back({run.graph({})});
      Repeat& repeat = repeats[place->second];
      for (Slot output : run.needed()) repeat.outputs.insert(output);
      ++repeat.count;
    }
  }
  std::multimap<size_t, Graph, std::greater<>> by_launches_spared;
  for (auto& [graph, outputs, count] : repeats) {
    graph.outputs.assign(outputs.begin(), outputs.end());
    const size_t spared = count * (graph.nodes.size() - 1);
    if (2 * count >= fewest) by_launches_spared.emplace(spared, std::move(graph));
  }
  std::vector<Graph> graphs;
  for (auto& [spared, graph] : by_launches_spared) graphs.push_back(std::move(graph));
  return graphs;
}

}  // namespace torch_tpu::graph
