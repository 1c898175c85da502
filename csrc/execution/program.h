// A segment, translated and compiled.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/policy.h"
#include "bounds/padding.h"
#include "graph/lowering.h"
#include "runtime/background.h"
#include "runtime/compiler.h"
#include "runtime/events.h"
#include "runtime/kernel_library.h"
#include "trace/segment.h"

namespace torch_tpu::execution {

using namespace trace;  // NOLINT(*-using-namespace)

/// An argument of 32-bit words. Those of the last launch need no second transfer.
class ScalarBuffer {
 public:
  PJRT_Buffer* on(int device, std::vector<uint32_t> words);

 private:
  int device_ = -1;
  std::vector<uint32_t> words_;
  pjrt::Buffer buffer_;
};

/// As in execution/tiers.h. Once its code is loaded, the global lock guards it.
struct Tiers {
  void put_off() { launches_until_final = policy::kManyLaunches; }

  bool is_quick = false;
  bool needs_final = false;  // the quick code cannot be launched
  bool has_failed = false;   // the final code will never come
  int64_t launches_until_final = 2;
  std::shared_ptr<const BackgroundCompile> final;
  /// What that has given. With collectives it is kept here until all ranks have theirs.
  std::shared_ptr<const LoadedProgram> ready;
};

/// What the device runs. The programs of one bucket share it.
struct Code {
  Code() = default;
  /// It finishes what needs the final sizes: blocks of logits, and kernels.
  Code(ops::Translation& translation, hlo::Values results,
       const std::vector<std::string>& donations, const ops::Mesh& mesh, Purpose purpose);

  Source source;                 // its text only until its final code is loaded
  Digest digest;                 // of that, if it has collectives
  std::vector<int64_t> donated;  // indices into the segment's inputs
  std::shared_ptr<const LoadedProgram> loaded;
  Tiers tiers;
  std::mutex loading;      // replicas in one process share their code
  bool is_loaded = false;  // under that mutex
  ScalarBuffer scalars, lengths;
};

/// How one set of sizes lies in the buffers of a bucket.
struct Fit {
  /// Null for an array that fills its buffer.
  std::vector<std::shared_ptr<const bounds::Padding>> inputs, outputs;
  std::vector<uint32_t> lengths;  // the last argument, if there are any
  int64_t useful_work = 0, padding_work = 0;

  bool is_loose = false;  // as in bounds::Family::Place
  /// Whether its family has come to rest at these sizes, which then deserve exact code.
  bool settled = false;
  int64_t launches = 0, family_launches_before = 0;
};

/// Says what it is, for errors.
std::string describe(const Segment& segment);

struct Schedule;

struct Program {
  /// It returns the segment's values at `outputs`, and has no code yet.
  Program(const Segment& segment, std::vector<graph::Slot> outputs);
  /// The same for a part of one.
  explicit Program(const graph::Graph& part);

  /// The program of a training step may return other values than the segment's outputs, since the
  /// gradients and logits that are alive at a log line are mostly not where the loop comes round.
  /// It leaves out only values that nothing but storages refer to, and with collectives none.
  bool serves(const Segment& segment) const;
  std::shared_ptr<const bounds::Padding> padding_of(size_t input) const {
    return fit ? fit->inputs[input] : nullptr;
  }
  Event event(std::string kind, bool training) const;

  /// Says what the program is, for errors.
  std::shared_ptr<const std::string> name;
  Digest shapeless_hash;
  size_t weight = 0;                 // of its operations
  std::vector<graph::Slot> outputs;  // the flag comes after them
  std::vector<int64_t> output_bytes;
  /// How many bytes of outputs it may return for nothing: about those of gradients and logits.
  int64_t spare_bytes = 0;
  ops::Packing packing;
  /// The scalars whose values are part of it.
  std::map<uint32_t, ops::Number> assumed;
  std::map<ops::KernelChoice, int> kernel_choices;
  std::shared_ptr<const std::vector<Error>> faults;  // null if there is no flag
  int32_t step_faults = 0;                           // as in graph::Lowered
  /// Set once a value that it left out had to be computed again.
  std::shared_ptr<bool> needs_all_outputs = std::make_shared<bool>(false);

  uint64_t described_in = 0;  // the watcher's epoch

  std::shared_ptr<Code> code;
  std::optional<Fit> fit;  // if the code is a bucket's
  /// If it is launched in parts. Its own code is then empty.
  std::shared_ptr<const Schedule> schedule;
  bool may_settle = false;  // and be whole from then on
  bool is_part = false;
  /// Those of all the programs that differ from it only in sizes.
  std::shared_ptr<std::atomic<int64_t>> family_launches = std::make_shared<std::atomic<int64_t>>();
};

}  // namespace torch_tpu::execution
