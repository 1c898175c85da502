#include "graph/pipeline.h"

#include <fstream>

#include "base/error.h"

namespace torch_tpu::graph {

void write_dump(const std::filesystem::path& path, const std::string& text) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  require(static_cast<bool>(std::ofstream(path) << text << std::flush),
          "TORCH_TPU_DUMP_DIR: cannot write ", path.native());
}

Graph Pass::operator()(Graph graph, const std::string& dump_dir) const {
  if (dump_dir.empty()) return run(std::move(graph));
  const std::string before = graph.text();
  const std::string stem = str(dump_dir, '/', Digest().add(before).hex(), '.', name);
  write_dump(stem + ".before.txt", before);
  Graph after = run(std::move(graph));
  write_dump(stem + ".after.txt", after.text());
  return after;
}

std::multimap<int, Pass>& passes() {
  static auto& all = *new std::multimap<int, Pass>;  // threads may outlive static destructors
  return all;
}

Graph run_passes(Graph graph, const std::string& dump_dir) {
  for (const auto& [order, pass] : passes()) graph = pass(std::move(graph), dump_dir);
  return graph;
}

}  // namespace torch_tpu::graph
