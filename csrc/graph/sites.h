// The lines of the user's code that ops came from. They are numbered from 1, and 0 is none.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

namespace torch_tpu::graph {

class Sites {
 public:
  uint32_t add(std::string label) {
    const std::scoped_lock lock(mutex_);
    labels_.push_back(std::move(label));
    return labels_.size() - 1;
  }
  std::string label(uint32_t site) {
    const std::scoped_lock lock(mutex_);
    return labels_.at(site);
  }

  /// Whether a program's instructions are named after their sites.
  std::atomic<bool> in_programs = false;

 private:
  std::mutex mutex_;
  std::vector<std::string> labels_{""};
};

inline Sites& sites = *new Sites;  // threads may outlive static destructors

}  // namespace torch_tpu::graph
