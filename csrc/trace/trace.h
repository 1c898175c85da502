// The pending nodes that will be cut together, in the order of their recording.
//
// Each thread has a trace for each device, and a backward pass joins the trace of its forward pass.
// A node's pending operands are always in its own trace. The trace does not own its nodes: one that
// no storage needs leaves a gap. Positions only grow, so they stay valid while the lock is away.
#pragma once

#include <memory>
#include <vector>

#include "runtime/faults.h"
#include "trace/fusing.h"
#include "trace/node.h"
#include "trace/step_history.h"

namespace torch_tpu::trace {

class Trace : public std::enable_shared_from_this<Trace> {
 public:
  enum class Kind : uint8_t {
    Thread,
    Alone,     // a collective that is launched by itself
    Backward,  // a backward pass that has met no pending value
    Deferred,  // already run, by a program that did not return these values
    Captured,  // never run: its nodes become one operation
    Failed,    // could not be run as a whole
  };

  struct Entry {
    Node* node;
    uint64_t signature, shapeless_hash;  // with its sizes, and without
  };

  /// One use of a long-lived storage by one kind of op.
  struct Use {
    size_t position;
    uint64_t key;
  };

  /// What trace/segment_ends.h remembers between calls.
  struct LoopHistory {
    std::vector<Use> uses;
    /// The shapeless hashes before the first use of a parameter in the last training step. A
    /// launch may have ended the forward pass for good, so those after the latest count too.
    std::vector<std::vector<uint64_t>> lead_ins;
    size_t lead_in_end = 0;
    bool in_forward = false;
    size_t backward_end = 0;
    /// Of the first backward pass that has not been launched.
    size_t first_pass_begin = 0, first_pass_end = 0;
    bool in_pass = false;
    /// Whether its steps show no parameters, so that any write may be an update.
    bool is_functional = false;
    size_t next_look = 0;
    int64_t uploaded_bytes = 0;
    size_t captured_weight = 0;
  };

  /// The positions that one call of an optimizer's `step` has recorded.
  struct OptimizerStep {
    size_t begin, end;
    StepTicket ticket;
    bool has_ended = false, makes_state = false;
  };

  Trace(int device, Kind kind);
  static std::shared_ptr<Trace> make(int device, Kind kind);
  static const std::shared_ptr<Trace>& of_this_thread(int device);
  static std::vector<std::shared_ptr<Trace>> all();
  /// Those of every thread, under the current snapshot or outside any.
  static std::vector<std::shared_ptr<Trace>> active_on(int device);

  int device() const { return device_; }
  Kind kind() const { return kind_; }
  ThreadId thread() const { return thread_; }
  bool is_anothers() const { return thread_ != kAnyThread && thread_ != caller(); }
  /// The Snapshot::number when it was made.
  uint64_t snapshot() const { return snapshot_; }
  bool active() const {
    return kind_ == Kind::Thread || kind_ == Kind::Alone || kind_ == Kind::Backward;
  }
  size_t begin() const { return begin_; }
  size_t end() const { return begin_ + entries_.size(); }
  const Entry& at(size_t position) const { return entries_[position - begin_]; }
  bool has_checks() const { return checks_end_ > begin_; }
  bool has_collectives() const { return collectives_end_ > begin_; }
  size_t collectives_end() const { return collectives_end_; }

  void append(Node& node);
  void forget(const Node& node) { entries_[node.position - begin_].node = nullptr; }
  std::vector<Node*> nodes_before(size_t position) const;

  /// Has the next segment return `array`, whether or not a storage holds it by then.
  void keep(Array* array) { kept_.emplace_back(array); }

  /// Drops the entries before `position`. Nodes that are still there move to a new trace of `kind`.
  std::shared_ptr<Trace> retire(size_t position, Kind kind);

  LoopHistory history;
  StepHistory steps;
  /// That of its last collective that might wait.
  Fusing fusing = Fusing::Never;
  /// Whether a thread will launch its collectives if it pauses.
  bool watched = false;
  /// Those that have not been launched.
  std::vector<OptimizerStep> optimizer_steps;
  /// The checks of the launches below this number must pass before a parameter is written.
  uint64_t unverified_until = 0;
  /// Those below this number have been waited for already.
  uint64_t verified_until = 0;
  /// While one of its values is being read, the outputs that are to be fetched with it.
  std::weak_ptr<std::vector<ArrayRef>> fetched;
  /// Of a deferred trace: set when its values turn out to be wanted.
  std::shared_ptr<bool> needs_all_outputs;

 private:
  int device_;
  Kind kind_;
  ThreadId thread_;
  uint64_t snapshot_;
  size_t begin_ = 0;
  size_t checks_end_ = 0, collectives_end_ = 0;
  std::vector<Entry> entries_;
  std::vector<ArrayRef> kept_;
};

}  // namespace torch_tpu::trace
