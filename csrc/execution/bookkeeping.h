// Between a model's launches, code checks masks and reads metrics, and each read would be a program
// of a few ops. The host evaluates those itself. It needs the global lock.
#pragma once

#include "base/memo.h"
#include "execution/choice.h"
#include "execution/program.h"
#include "hlo/evaluation.h"

namespace torch_tpu::execution {

/// A graph that the host can evaluate.
struct HostProgram {
  HostProgram(const graph::Graph& graph, const ops::Target& target)
      : lowered(graph, target), evaluation(lowered.translation.builder(), lowered.results) {}

  graph::Lowered lowered;
  hlo::Evaluation evaluation;
};

class Bookkeeping {
 public:
  /// A large program shows that there is a model, and so does a weight or a batch.
  void note_launch(const Program& program);
  void note_upload(const hlo::Type& type);
  /// Whether a read of this trace's values may be taken for it.
  bool is_due(const Trace& trace) const;
  /// Null if the device should run the segment.
  std::shared_ptr<const HostProgram> program_for(const Segment& segment, const ops::Target& target);
  void count_read() { --reads_left_; }

 private:
  int64_t reads_left_ = 0;
  Memo<std::shared_ptr<const HostProgram>> programs_{policy::kHostPrograms};
};

std::atomic<Choice>& host_evaluation();

/// Computes a pending value on the host if it is bookkeeping, and says whether it has. Heavier work
/// stays pending. It may give the lock up, and throws as a read does.
bool evaluate_bookkeeping(Lock& lock, const ArrayRef& value);

/// Executor::evaluate in a real run.
bool run_on_host(const HostProgram& program, const Segment& segment, int device);

}  // namespace torch_tpu::execution
