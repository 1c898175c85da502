// The files of TORCH_TPU_DUMP_DIR.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "base/error.h"

namespace torch_tpu::graph {

/// It makes the file's folder too.
inline void write_dump(const std::filesystem::path& path, const std::string& text) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  require(static_cast<bool>(std::ofstream(path) << text << std::flush),
          "TORCH_TPU_DUMP_DIR: cannot write ", path.native());
}

}  // namespace torch_tpu::graph
