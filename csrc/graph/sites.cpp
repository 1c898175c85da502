#include "graph/sites.h"

#include <mutex>
#include <vector>

namespace torch_tpu::graph {
namespace {

struct Sites {
  std::mutex mutex;
  std::vector<std::string> labels{""};
};

Sites& sites() {
  static auto& all = *new Sites;  // threads may outlive static destructors
  return all;
}

}  // namespace

uint32_t add_site(std::string label) {
  const std::scoped_lock lock(sites().mutex);
  sites().labels.push_back(std::move(label));
  return sites().labels.size() - 1;
}

std::string site_label(uint32_t site) {
  const std::scoped_lock lock(sites().mutex);
  return sites().labels.at(site);
}

std::atomic<bool>& sites_in_programs() {
  static std::atomic<bool> flag = false;
  return flag;
}

}  // namespace torch_tpu::graph
