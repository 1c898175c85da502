// An entry is: a checksum of the executable, the whole key, and the executable. The key is compared
// in full, so the hash in the file's name is only a way to find it.
#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "base/digest.h"
#include "base/text.h"

namespace torch_tpu::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntrySuffix = ".xla";
constexpr std::string_view kPartialSuffix = ".xla-partial";
constexpr size_t kChecksumSize = 32;

struct CloseFile {
  void operator()(FILE* file) const { (void)std::fclose(file); }
};
using File = std::unique_ptr<FILE, CloseFile>;

File adopt(int descriptor, const char* mode) {
  return File(descriptor < 0 ? nullptr : fdopen(descriptor, mode));
}

std::string checksum(std::string_view bytes) { return Digest().add(bytes).hex(); }

}  // namespace

DiskCache::DiskCache(fs::path directory, int64_t capacity_bytes, std::string identity)
    : directory_(std::move(directory)), capacity_(capacity_bytes), identity_(std::move(identity)) {}

std::string DiskCache::key(const std::string& text) const {
  return str("torch_tpu cache 1\n", identity_, text.size(), '\n', text);
}

fs::path DiskCache::path(const std::string& key) const {
  return directory_ / str(checksum(key), kEntrySuffix);
}

std::optional<std::string> DiskCache::find(const std::string& text) const {
  const std::string wanted = key(text);
  const File file = adopt(open(path(wanted).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), "rb");
  struct stat status{};
  if (!file || fstat(fileno(file.get()), &status) != 0) return std::nullopt;
  // An entry is machine code, so nobody else may have been able to write it.
  if (!S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 || status.st_size > capacity_) {
    return std::nullopt;
  }
  std::string entry(status.st_size, '\0');
  const size_t header = kChecksumSize + wanted.size();
  if (entry.size() < header ||
      std::fread(entry.data(), 1, entry.size(), file.get()) != entry.size() ||
      entry.compare(kChecksumSize, wanted.size(), wanted) != 0 ||
      !entry.starts_with(checksum(std::string_view(entry).substr(header)))) {
    return std::nullopt;
  }
  futimens(fileno(file.get()), nullptr);  // eviction goes by this time
  entry.erase(0, header);
  return entry;
}

void DiskCache::store(const std::string& text, const std::string& executable) const {
  std::error_code ignored;
  if (fs::create_directories(directory_, ignored)) {
    fs::permissions(directory_, fs::perms::owner_all, ignored);
  }
  const std::string entry_key = key(text);
  const std::string entry = str(checksum(executable), entry_key, executable);
  std::string partial = directory_ / str("XXXXXX", kPartialSuffix);
  const File file = adopt(mkostemps(partial.data(), kPartialSuffix.size(), O_CLOEXEC), "wb");
  if (!file) return;
  if (std::fwrite(entry.data(), 1, entry.size(), file.get()) != entry.size() ||
      std::fflush(file.get()) != 0 || std::rename(partial.c_str(), path(entry_key).c_str()) != 0) {
    fs::remove(partial, ignored);
    return;
  }
  allowance_ -= std::ssize(entry);
  if (allowance_ < 0) evict();
}

// Removes the least recently used entries, and only files that this class names.
void DiskCache::evict() const {
  struct Entry {
    fs::file_time_type used;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  const auto abandoned = fs::file_time_type::clock::now() - std::chrono::hours(1);
  for (fs::directory_iterator it(directory_, error); it != fs::directory_iterator();
       it.increment(error)) {
    const fs::path& file = it->path();
    const auto used = fs::last_write_time(file, error);
    const auto bytes = static_cast<int64_t>(fs::file_size(file, error));
    if (error) continue;
    if (file.extension() == kPartialSuffix && used < abandoned) fs::remove(file, error);
    if (file.extension() == kEntrySuffix && file.stem().native().size() == kChecksumSize) {
      entries.push_back({used, bytes, file});
    }
  }
  std::ranges::sort(entries, std::greater{}, &Entry::used);
  const int64_t margin = capacity_ / 16;
  int64_t total = margin;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > capacity_) fs::remove(entry.path, error);
  }
  allowance_ = margin;
}

}  // namespace torch_tpu::runtime
