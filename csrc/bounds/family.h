// The programs that have one structure, and the buckets that serve them.
#pragma once

#include <memory>
#include <unordered_set>

#include "bounds/choice.h"

namespace torch_tpu::bounds {

struct Bucket {
  std::shared_ptr<const Plan> plan;
  Dims bounds;
};

class Family {
 public:
  struct Place {
    std::shared_ptr<const Bucket> bucket;
    Dims lengths;
    bool is_new = false;
    bool is_loose = false;  // and should be chosen again if the family turns out to run often
  };

  struct Circumstances {
    std::vector<const Padding*> arguments;  // as for find_pins
    size_t exact_sizes = 0;                 // how many to compile as they are, before any is padded
    bool runs_seldom = false;
  };

  /// Where a program belongs, unless its family has come in too few sizes to be padded.
  std::optional<Place> place(const Outline& outline, const Circumstances& circumstances);
  /// Offers a new bucket, which has been compiled, to later programs.
  void add(std::shared_ptr<const Bucket> bucket);

  /// It is told of each place in turn. When sizes that grow steadily come near their bounds, it
  /// gives, once, the bucket that they will need next.
  std::shared_ptr<const Bucket> next_bucket(const Place& place);
  void add_foreseen(std::shared_ptr<const Bucket> bucket) { buckets_.push_back(std::move(bucket)); }

 private:
  struct Growth {
    const Bucket* bucket = nullptr;
    Dims lengths, steps;  // of the bounded quantities
    int streak = 0;
  };

  Growth growth_;
  std::unordered_set<const Bucket*> outgrown_;
  Variation variation_;
  std::unordered_set<Digest, Digest::Hash> exact_sizes_;
  std::vector<std::shared_ptr<const Bucket>> buckets_;
  double total_work_ = 0;
  int64_t placed_ = 0;
};

}  // namespace torch_tpu::bounds
