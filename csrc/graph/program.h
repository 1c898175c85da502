// A cut, translated and compiled, and the cache of those.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/memo.h"
#include "graph/cut.h"
#include "ops/packing.h"
#include "pjrt/executable.h"

namespace torch_tpu::graph {

struct Program {
  /// Lowers the cut's nodes, which gives `text`.
  Program(const Cut& cut, const ops::Target& target);

  std::string text;  // until it is compiled
  size_t argument_count = 0;
  /// Says what the program is, for errors.
  std::shared_ptr<const std::string> name;

  std::vector<uint32_t> outputs;  // indices into the cut's values; the flag comes after them
  std::vector<int64_t> output_bytes;
  std::vector<int64_t> donated;  // indices into the cut's inputs
  /// How many bytes of outputs it may return for nothing: about those of gradients and logits.
  int64_t spare_bytes = 0;
  ops::Packing packing;
  std::shared_ptr<const std::vector<Error>> faults;  // null if there is no flag

  pjrt::LoadedExecutable executable;
  int64_t memory_bytes = 0;  // by the compiler's count

  /// Set once a value that it left out had to be computed again.
  std::shared_ptr<bool> regretted = std::make_shared<bool>(false);

  /// The last launch's scalars, which need no second transfer.
  struct {
    int device = -1;
    std::vector<uint32_t> words;
    pjrt::Buffer buffer;
  } last_scalars;
};

class ProgramCache {
 public:
  /// The program of a training step may return other values than the cut's outputs, since the
  /// gradients and logits that are alive at a log line are mostly not where the loop comes round.
  /// It leaves out only values that nothing but storages refer to.
  std::shared_ptr<Program> find(const Cut& cut);
  bool knows(const Digest& digest) { return programs_.find(digest) != nullptr; }
  void insert(const Digest& digest, std::shared_ptr<Program> program);

 private:
  Memo<std::vector<std::shared_ptr<Program>>> programs_{512};
};

/// The text of a program that holds `operation` alone.
std::string text_of(const ops::Operation& operation, const ops::Target& target);

}  // namespace torch_tpu::graph
