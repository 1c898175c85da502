// Attention of a ragged batch over a cache in pages: by JAX's kernel, and the reference.
#pragma once

#include "ops/common.h"

namespace torch_tpu::ops {

/// Its integers have 32 bits, and have been checked.
struct PagedAttention {
  Precision precision;
  /// [token, head, feature], with the sequences one after another. Rows past them give zeros.
  Value query;
  /// [page, position, 2 * key head, feature]: each head's key and then its value.
  Value pages;
  /// For each sequence: its queries, its keys, of which the queries' are the last, and its pages.
  Value query_counts, key_counts, table;
  double scale;
  /// How many keys a query sees, with its own.
  std::optional<int64_t> window;
  double cap = 0;
};

Value paged_attention_in_blocks(const Target& target, const PagedAttention& attention);

inline constexpr std::string_view kRaggedPaged = "ragged paged attention";
/// Why the kernel cannot take it. Empty if nothing stands in the way.
std::string ragged_paged_obstacle(const PagedAttention& attention);
Value paged_attention_by_kernel(const PagedAttention& attention);

}  // namespace torch_tpu::ops
