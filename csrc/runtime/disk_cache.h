// Executables on disk, shared by the processes of one user. No failure here is an error.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace torch_tpu::runtime {

class DiskCache {
 public:
  /// `identity` is everything but a program's text that its executable depends on.
  DiskCache(std::filesystem::path directory, int64_t capacity_bytes, std::string identity);

  std::optional<std::string> find(const std::string& text) const;
  void store(const std::string& text, const std::string& executable) const;

 private:
  std::string key(const std::string& text) const;
  std::filesystem::path path(const std::string& key) const;
  void evict() const;

  std::filesystem::path directory_;
  int64_t capacity_;
  std::string identity_;
  /// How much may be stored before the directory's size is looked at again.
  mutable std::atomic<int64_t> allowance_ = 0;
};

}  // namespace torch_tpu::runtime
