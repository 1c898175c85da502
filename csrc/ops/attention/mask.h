// Which keys a query sees, in a form that needs no array of queries by keys.
#pragma once

#include <memory>

#include "ops/common.h"

namespace torch_tpu::ops {

/// A query sees the keys from `before` places before its own to `after` places after it.
struct Band {
  std::optional<int64_t> before, after;
};

struct Mask {
  /// Reads the instructions that make `given`, which is true where a key is seen, or is added to
  /// the scores. What it cannot see through stays as `rest`. `scores` is [batch, head, query, key].
  static Mask of(Translation& translation, Value given, const Dims& scores);

  Band band;
  /// [batch, query] and [batch, key] of 32-bit integers, or both absent. A query sees the keys that
  /// have its id. No query's id is 0.
  Value query_ids, key_ids;
  /// As `given`, of rank 4.
  Value rest;
  /// If `rest` compares positions that are data, as a packed batch's are: the mask that it is if
  /// they rise along each sequence, and whether they do.
  std::shared_ptr<const Mask> likely;
  Value likely_holds;
};

}  // namespace torch_tpu::ops
