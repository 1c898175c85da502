// torch.tpu.paged_attention, and its reference.
#include "ops/attention/paged.h"

#include <cmath>

#include "hlo/subarray.h"
#include "ops/attention/attention.h"

namespace torch_tpu::ops {
namespace {

constexpr int64_t kKeysAtOnce = 128, kQueriesAtOnce = 64;
// The queries of a sequence that has no more, or of a batch that has no more, go one at a time.
constexpr int64_t kFewQueries = 4, kSmallBatch = 16;

Value entry(Value vector, Value index) {
  return reshape(dynamic_slice_in_dim(vector, 0, index, 1), {});
}

Value ceiling_quotient(Value x, int64_t divisor) { return (x + (divisor - 1)) / divisor; }

// The CPU compiler converts all of a bfloat16 array to write a row, so there a cache may be kept as
// integers. Casting those whole would copy them.
Value as_stored(Value pages) {
  const Instruction* cast =
      pages.builder().made_by(without_reshapes(pages), "stablehlo.bitcast_convert");
  return cast != nullptr && cast->operands[0].numel() == pages.numel() ? cast->operands[0] : pages;
}

// `queries` are those at the positions from `first` up to `end` of a sequence, and then any.
Value attend_tile(const Target& target, const PagedAttention& of, Value queries, Value own_pages,
                  Value first, Value end) {
  const int64_t page = of.pages.size(1), heads = of.pages.size(2) / 2, width = of.pages.size(3);
  const Value slots = reshape(as_stored(of.pages), {of.pages.size(0) * page, 2 * heads, width});
  const Value begin = of.window ? maximum(first - (*of.window - 1), 0) : scalar_like(first, 0);
  const auto heads_first = [](Value x) {
    return transpose(reshape(x, concat({1}, x.dims())), {0, 2, 1, 3});
  };
  const Attention all{.precision = of.precision,
                      .query = heads_first(queries),
                      .value = heads_first(queries),
                      .scale = of.scale,
                      .cap = of.cap};
  const auto block = [&](Value trip) {
    const Value places =
        iota(first.builder(), {DType::I32, {kKeysAtOnce}}, 0) + (begin + trip * kKeysAtOnce);
    // What lies past the end may be NaN, which a weight of 0 would not hide.
    const Value read = minimum(places, end - 1);
    const Value pages = gather(own_pages, as_coordinates(read / page), {.indexed = {0}});
    const Value stored =
        gather(slots, as_coordinates(pages * page + remainder(read, page)), slices_along(0, 3, 1));
    const Value both = convert(bitcast_convert(stored, of.pages.dtype()), queries.dtype());
    const Type scores{DType::I32, {1, 1, queries.size(0), kKeysAtOnce}};
    const Value behind = iota(first.builder(), scores, 2) + first - places;
    Attention part = all;
    part.key = heads_first(slice_in_dim(both, 1, 0, 2 * heads, 2));
    part.value = heads_first(slice_in_dim(both, 1, 1, 2 * heads, 2));
    part.mask.rest = of.window ? (behind >= 0) & (behind < *of.window) : behind >= 0;
    return part;
  };
  const Value trips = ceiling_quotient(end - begin, kKeysAtOnce);
  const Value output = attend_block_by_block(target, all, trips, block).output;
  return reshape(transpose(output, {0, 2, 1, 3}), queries.dims());
}

// Writes the rows of the `chosen` sequences, `rows` at a time.
Value attend_in_tiles(const Target& target, const PagedAttention& of, Value output, Value chosen,
                      int64_t rows) {
  const Value tiles = select(chosen, ceiling_quotient(of.query_counts, rows), 0);
  const Value tile_ends = scan(tiles, 0, 0, plus);
  const Value row_ends = scan(of.query_counts, 0, 0, plus);
  const Value queries = pad_in_dim(of.query, 0, 0, 0, output.size(0) - of.query.size(0));
  return for_loop(reduce_sum(tiles, {0}), {output}, [&](Value tile, const Values& state) {
    const Value sequence = reduce_sum(convert(tile_ends <= tile, DType::I32), {0});
    const Value done = (tile - entry(tile_ends - tiles, sequence)) * rows;
    const Value left = entry(of.query_counts, sequence) - done;
    const Value row = entry(row_ends, sequence) - left;
    const Value first = entry(of.key_counts, sequence) - left;
    const Value made = attend_tile(target, of, dynamic_slice_in_dim(queries, 0, row, rows),
                                   flatten(dynamic_slice_in_dim(of.table, 0, sequence, 1)), first,
                                   first + minimum(left, rows));
    const Value kept = rows == 1 ? made
                                 : select(iota_like(made, 0) < left, made,
                                          dynamic_slice_in_dim(state[0], 0, row, rows));
    return Values{dynamic_update_slice_in_dim(state[0], kept, 0, row)};
  })[0];
}

// Where the pages are one layer's of a stacked cache, the table points into the stack instead.
void look_into_stack(PagedAttention& attention) {
  const std::optional<Subarray> box = Subarray::of(attention.pages);
  if (!box) return;
  Dims places;
  Value offset = constant(attention.pages.builder(), DType::I32, 0);
  int64_t pages = 1;
  for (const Subarray::Axis& axis : box->axes) {
    const bool is_within_a_page = !places.empty() || axis.place > 0;
    if (is_within_a_page && axis.start) return;
    if (axis.place >= 0) places.push_back(axis.place);
    if (is_within_a_page) continue;
    offset = axis.start ? offset * axis.length + axis.start : offset * axis.length;
    pages *= axis.length;
  }
  if (!std::ranges::is_sorted(places) || index_type(pages * attention.pages.size(1)) != DType::I32)
    return;
  attention.pages = reshape(box->source, concat({pages}, take(attention.pages.dims(), {1, 2, 3})));
  attention.table = attention.table + offset;
}

// After a failed check no sequence is left, since the kernel would read wherever it is told to.
void add_sequences(Op& op, PagedAttention& attention, Value lengths, Value table, Value starts) {
  const size_t earlier = op.translation().checks().size();
  const int64_t sequences = lengths.size(0), page = attention.pages.size(1);
  const Value counts =
      slice_in_dim(starts, 0, 1, sequences + 1) - slice_in_dim(starts, 0, 0, sequences);
  const Value rises = pad_in_dim(counts >= 0, true, 0, 1, 0) & (starts >= 0);
  op.check(rises & (starts <= select(eq(iota_like(starts, 0), 0), 0,
                                     scalar_like(starts, attention.query.size(0)))),
           Error::Kind::Runtime,
           "query_starts must begin with 0, never fall, and stay within the queries");
  const Value used = counts > 0;
  const Value queries = convert(counts, DType::I32), keys = convert(lengths, DType::I32);
  op.check(~used | ((lengths >= 0) & (lengths <= table.size(1) * page) & (keys >= queries)),
           Error::Kind::Runtime,
           "each of kv_lengths must count its sequence's queries, and fit its row of page_table");
  const Value position = iota_like(table, 1) * page;
  Value is_read = along(used, table, 0) & (position < along(keys, table, 0));
  if (attention.window)
    is_read =
        is_read & (position + page > along(keys - queries - (*attention.window - 1), table, 0));
  const int64_t pages = attention.pages.size(0);
  op.check(~is_read | ((table >= 0) & (table < pages)), Error::Kind::Bounds,
           str("index out of range for a cache of ", pages, " pages"));

  Value sound = used;
  for (Value check : std::span(op.translation().checks()).subspan(earlier)) sound = sound & check;
  attention.query_counts = select(sound, queries, 0);
  attention.key_counts = select(sound, keys, 0);
  attention.table = convert(clamp(0, table, pages - 1), DType::I32);
}

void check_types(Value query, Value pages, Value lengths, Value table, Value starts) {
  require(query.rank() == 3 && pages.rank() == 4 && pages.numel() > 0 && pages.size(2) % 2 == 0 &&
              query.size(1) > 0 && query.size(1) % (pages.size(2) / 2) == 0 &&
              query.size(2) == pages.size(3),
          "expected queries of (token, head, feature) and pages of (page, position, 2 * key head, "
          "feature), but got ",
          query.dims(), " and ", pages.dims());
  const bool is_narrow =
      byte_size(pages.dtype()) == 1 && (is_float(pages.dtype()) || pages.dtype() == DType::I8);
  require(is_float(query.dtype()) && byte_size(query.dtype()) > 1 &&
              (pages.dtype() == query.dtype() || is_narrow),
          "expected floating-point queries, and pages of their dtype, int8 or float8, but got ",
          query.dtype(), " and ", pages.dtype());
  require(lengths.rank() == 1 && table.rank() == 2 && table.size(0) == lengths.size(0) &&
              table.size(1) > 0 && starts.dims() == Dims{lengths.size(0) + 1},
          "expected kv_lengths of (sequence), page_table of (sequence, page) and query_starts of "
          "(sequence + 1), but got ",
          lengths.dims(), ", ", table.dims(), " and ", starts.dims());
  for (Value integers : {lengths, table, starts}) {
    require(integers.dtype() == DType::I32 || integers.dtype() == DType::I64,
            "expected lengths, pages and starts of dtype Int or Long, but got ", integers.dtype());
  }
  require(index_type(std::max(pages.size(0), table.size(1)) * pages.size(1)) == DType::I32,
          "a cache must hold fewer than 2**31 tokens");
}

Value paged_attention(Op& op, Precision precision, Value query, Value pages, Value lengths,
                      Value table, Value starts, std::optional<double> scale,
                      std::optional<int64_t> window, std::optional<double> cap,
                      std::optional<Operand> key_scale, std::optional<Operand> value_scale) {
  check_types(query, pages, lengths, table, starts);
  require(window.value_or(1) > 0, "sliding_window must be positive");
  require(cap.value_or(1) > 0 && std::isfinite(cap.value_or(1)), "soft_cap must be positive");
  require(std::isfinite(scale.value_or(1)), "scale must be finite");
  if (query.size(0) == 0 || lengths.size(0) == 0) return full_like(query, 0);
  const auto scaled = [](Value x, const std::optional<Operand>& factor) {
    return factor ? convert(widen(x) * factor->to(widened(x.dtype())), x.dtype()) : x;
  };
  PagedAttention attention{
      .precision = precision_for(query.dtype(), precision),
      .query = scaled(query, key_scale),
      .pages = pages,
      .scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(2)))),
      .window = window && index_type(*window) == DType::I32 ? window : std::nullopt,
      .cap = cap.value_or(0)};
  add_sequences(op, attention, lengths, table, starts);
  look_into_stack(attention);
  const std::string what = str("paged attention of ", query.dtype(), query.dims());
  const bool by_kernel = op.translation().takes_kernel(
      {what, std::string(kRaggedPaged), ragged_paged_obstacle(attention)});
  return scaled(by_kernel ? paged_attention_by_kernel(attention)
                          : paged_attention_in_blocks(op.target(), attention),
                value_scale);
}
LOWER("torch_tpu::paged_attention", paged_attention);

}  // namespace

Value paged_attention_in_blocks(const Target& target, const PagedAttention& attention) {
  const Value query = attention.query, counts = attention.query_counts;
  if (query.size(0) <= kSmallBatch)
    return attend_in_tiles(target, attention, full_like(query, 0), counts > 0, 1);
  // A tile may reach past the last query.
  Value output = pad_in_dim(full_like(query, 0), 0, 0, 0, kQueriesAtOnce);
  output = attend_in_tiles(target, attention, output, counts <= kFewQueries, 1);
  output = attend_in_tiles(target, attention, output, counts > kFewQueries, kQueriesAtOnce);
  return slice_in_dim(output, 0, 0, query.size(0));
}

}  // namespace torch_tpu::ops
