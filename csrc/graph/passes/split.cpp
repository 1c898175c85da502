// Parts the nodes that need a compile for each size from those that can be padded.
#include "base/policy.h"
#include "graph/pipeline.h"

namespace torch_tpu::graph {

Pass split_around(std::set<size_t> positions) {
  return {"split", [positions = std::move(positions)](Graph graph) {
            std::vector<Node>& nodes = graph.nodes;
            if (nodes.size() <= (policy::kFewestSparedNodes + 1) * positions.size()) return graph;
            for (size_t i = 1; i < nodes.size(); ++i) {
              nodes[i].starts_part = positions.contains(nodes[i - 1].position) !=
                                     positions.contains(nodes[i].position);
            }
            return graph;
          }};
}

}  // namespace torch_tpu::graph
