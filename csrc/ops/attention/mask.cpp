#include "ops/attention/mask.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/policy.h"

namespace torch_tpu::ops {
namespace {

// The axes of the scores, and what an axis of size 1 stands for.
constexpr int64_t kOfBatch = 0, kOfHeads = 1, kOfQueries = 2, kOfKeys = 3, kOfNothing = -1;

// A value that goes into the mask, and the axis of the scores that each of its own runs along.
struct Source {
  Source(Value x, Dims axes) : value(x), roles(std::move(axes)) {
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      if (value.size(axis) == 1) roles[axis] = kOfNothing;
    }
  }

  const Instruction* maker() const { return value.builder().maker(value); }
  bool made_by(std::string_view op) const { return maker() != nullptr && maker()->op == op; }
  bool has(int64_t role) const { return contains(roles, role); }
  /// Of an elementwise instruction.
  Source operand(size_t i) const { return Source(maker()->operands[i], roles).plain(); }

  /// Before the instructions that only move or repeat it.
  Source plain() const {
    Source source = *this;
    while (const std::optional<Source> earlier = source.unmoved()) source = *earlier;
    return source;
  }

  /// With the scores' axes of these roles, if it has no others.
  Value along(const Dims& scores, const Dims& wanted) const {
    Dims own;
    Dims axes;
    for (int64_t axis = 0; axis < value.rank(); ++axis) {
      if (roles[axis] == kOfNothing) continue;
      own.push_back(value.size(axis));
      axes.push_back(std::ranges::find(wanted, roles[axis]) - wanted.begin());
    }
    return broadcast_in_dim(reshape(value, own), take(scores, wanted), axes);
  }

  Value value;
  Dims roles;

 private:
  std::optional<Source> unmoved() const {
    if (made_by("stablehlo.optimization_barrier"))
      return Source(maker()->operands[value.id() - maker()->results[0].id()], roles);
    if (made_by("stablehlo.broadcast_in_dim"))
      return Source(maker()->operands[0], take(roles, maker()->axes));
    if (made_by("stablehlo.transpose"))
      return Source(maker()->operands[0], take(roles, inverse(maker()->axes)));
    if (!made_by("stablehlo.reshape")) return std::nullopt;
    const Value earlier = maker()->operands[0];
    Dims axes(earlier.rank());
    int64_t own = -1;
    for (int64_t axis = 0; axis < earlier.rank(); ++axis) {
      if (earlier.size(axis) == 1) continue;
      for (++own; value.size(own) == 1;) ++own;
      if (value.size(own) != earlier.size(axis)) return std::nullopt;
      axes[axis] = roles[own];
    }
    return Source(earlier, axes);
  }
};

// A sum of multiples of the query's position, of the key's, and of 1.
struct Linear {
  double query = 0, key = 0, constant = 0;

  bool is_constant() const { return query == 0 && key == 0; }
  Linear operator*(double factor) const {
    return {query * factor, key * factor, constant * factor};
  }
  Linear operator+(const Linear& other) const {
    return {query + other.query, key + other.key, constant + other.constant};
  }
};

// The two values that an array may hold: where a key is seen, and where it is not.
struct Sense {
  double seen, hidden;
};
constexpr Sense kSeenIfTrue{1, 0}, kSeenIfFalse{0, 1}, kAdded{0, -kInfinity};

// Whether a conversion leaves 0, 1 and minus infinity as they are.
bool keeps_flags(DType from, DType to) {
  const auto is_plain = [](DType dtype) {
    return !is_inexact(dtype) || (is_float(dtype) && byte_size(dtype) > 1);
  };
  return is_plain(from) && is_plain(to) && (is_float(to) || !is_float(from));
}

std::string_view direction_of(const Instruction& comparison) {
  const std::string_view attributes = comparison.attributes;
  return attributes.substr(attributes.size() - 3, 2);
}

// Each of its tests gives whether it has understood all of a value. The band holds either way.
class MaskReader {
 public:
  MaskReader(const Translation& translation, const Dims& scores)
      : translation_(translation), scores_(scores) {}

  bool read(const Source& x, Sense sense);
  /// After all was understood.
  void add_ids(Mask& mask) const;
  bool has_guessed() const { return !guessed_.empty(); }
  /// Whether what it has taken for causal is so, wherever the ids agree.
  Value guesses_hold(const Mask& mask) const;

  Band band;
  std::vector<uint32_t> scalars;  // whose values it has relied on

 private:
  struct Condition {
    Source source;
    bool seen_if;
  };

  bool out_of_steps() { return ++steps_ > policy::kLongestSearch; }
  std::optional<double> number(const Source& x);
  std::optional<double> flag(const Source& x);
  std::optional<Linear> linear(const Source& x);
  std::optional<Linear> linear_arithmetic(const Source& x);
  bool read_both(const Source& a, Sense first, const Source& b, Sense second);
  bool read_selection(const Source& x, Sense sense);
  bool read_equality(const Source& x, bool seen_if_equal);
  bool read_order(const Source& low, const Source& high, bool strict);
  bool bound(const Linear& at_most_zero);

  const Translation& translation_;
  const Dims& scores_;
  std::vector<Condition> conditions_;  // of a key alone, or of a query alone
  std::vector<Condition> guessed_;     // that a key's position is not past a query's
  std::vector<Source> segments_;       // the queries', and the keys'
  size_t steps_ = 0;
};

std::optional<double> MaskReader::number(const Source& x) {
  const DType dtype = x.value.dtype();
  if (const auto known = translation_.known_scalar(x.value)) {
    const auto& [index, given] = *known;
    // One that its dtype might change is of no use.
    const bool is_flag =
        given.real == 0 || given.real == 1 || (is_float(dtype) && given.real == -kInfinity);
    if (given.imag != 0 || !keeps_flags(dtype, dtype) ||
        !(is_flag || (given.integral() && is_signed(dtype))))
      return std::nullopt;
    scalars.push_back(index);
    return given.real;
  }
  if (!x.made_by("stablehlo.constant") || x.maker()->amounts.empty()) return std::nullopt;
  const int64_t bits = x.maker()->amounts[0];
  if (dtype == DType::F32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return dtype == DType::F64 ? std::bit_cast<double>(bits) : static_cast<double>(bits);
}

// A constant that is 0, 1 or minus infinity.
std::optional<double> MaskReader::flag(const Source& x) {
  if (const std::optional<double> value = number(x))
    return *value == 0 || *value == 1 || *value == -kInfinity ? value : std::nullopt;
  if (out_of_steps() || !x.made_by("stablehlo.convert")) return std::nullopt;
  return keeps_flags(x.operand(0).value.dtype(), x.value.dtype()) ? flag(x.operand(0))
                                                                  : std::nullopt;
}

std::optional<Linear> MaskReader::linear(const Source& x) {
  const DType dtype = x.value.dtype();
  if (out_of_steps() || (dtype != DType::I32 && dtype != DType::I64)) return std::nullopt;
  const std::optional<Linear> form = linear_arithmetic(x);
  if (!form) return std::nullopt;
  const double largest = (std::abs(form->query) * static_cast<double>(scores_[kOfQueries])) +
                         (std::abs(form->key) * static_cast<double>(scores_[kOfKeys])) +
                         std::abs(form->constant);
  return largest < 0x1p31 ? form : std::nullopt;  // so nothing has wrapped round
}

std::optional<Linear> MaskReader::linear_arithmetic(const Source& x) {
  if (const std::optional<double> value = number(x)) return Linear{.constant = *value};
  if (x.made_by("stablehlo.iota")) {
    const int64_t role = x.roles[x.maker()->axes[0]];
    if (role == kOfBatch || role == kOfHeads) return std::nullopt;
    return Linear{role == kOfQueries ? 1.0 : 0.0, role == kOfKeys ? 1.0 : 0.0};
  }
  if (x.maker() == nullptr || !x.maker()->elementwise) return std::nullopt;
  const std::optional<Linear> a = linear(x.operand(0));
  if (!a || x.made_by("stablehlo.convert")) return a;
  if (x.made_by("stablehlo.negate")) return *a * -1;
  const auto b = x.maker()->operands.size() == 2 ? linear(x.operand(1)) : std::nullopt;
  if (!b) return std::nullopt;
  if (x.made_by("stablehlo.add")) return *a + *b;
  if (x.made_by("stablehlo.subtract")) return *a + (*b * -1);
  if (x.made_by("stablehlo.multiply") && a->is_constant()) return *b * a->constant;
  if (x.made_by("stablehlo.multiply") && b->is_constant()) return *a * b->constant;
  return std::nullopt;
}

bool MaskReader::bound(const Linear& at_most_zero) {
  if (std::abs(at_most_zero.key) != 1 || at_most_zero.query != -at_most_zero.key) return false;
  std::optional<int64_t>& side = at_most_zero.key > 0 ? band.after : band.before;
  const double reach = std::clamp(-at_most_zero.constant, -0x1p30, 0x1p30);  // added in 32 bits
  side = std::min(side.value_or(INT64_MAX), static_cast<int64_t>(reach));
  return true;
}

bool MaskReader::read_order(const Source& low, const Source& high, bool strict) {
  const bool is_distance = low.made_by("stablehlo.abs");
  const std::optional<Linear> a = linear(is_distance ? low.operand(0) : low);
  const std::optional<Linear> b = a ? linear(high) : std::nullopt;
  if (!a || !b) return false;
  const Linear rest = (*b * -1) + Linear{.constant = strict ? 1.0 : 0.0};
  return bound(*a + rest) && (!is_distance || bound((*a * -1) + rest));
}

bool MaskReader::read_equality(const Source& x, bool seen_if_equal) {
  std::array sides{x.operand(0), x.operand(1)};
  if (flag(sides[1]) == 0) return read(sides[0], seen_if_equal ? kSeenIfFalse : kSeenIfTrue);
  if (sides[0].has(kOfKeys)) std::swap(sides[0], sides[1]);
  if (!seen_if_equal || !segments_.empty() || x.has(kOfHeads) || sides[0].has(kOfKeys) ||
      sides[1].has(kOfQueries) || is_inexact(sides[0].value.dtype())) {
    return false;
  }
  segments_.assign(sides.begin(), sides.end());
  return true;
}

bool MaskReader::read_both(const Source& a, Sense first, const Source& b, Sense second) {
  const bool understood = read(a, first);
  return read(b, second) && understood;
}

bool MaskReader::read_selection(const Source& x, Sense sense) {
  if (flag(x.operand(2)) == sense.hidden)
    return read_both(x.operand(0), kSeenIfTrue, x.operand(1), sense);
  return flag(x.operand(1)) == sense.hidden &&
         read_both(x.operand(0), kSeenIfFalse, x.operand(2), sense);
}

bool MaskReader::read(const Source& x, Sense sense) {
  if (flag(x) == sense.seen) return true;
  const bool is_bool = x.value.dtype() == DType::Bool;
  const bool seen_if = sense.seen != 0;
  if (out_of_steps() || (sense.hidden < 0 && !is_float(x.value.dtype()))) return false;
  if (is_bool && !x.has(kOfHeads) && !(x.has(kOfQueries) && x.has(kOfKeys))) {
    conditions_.push_back({x, seen_if});
    return true;
  }
  if (x.made_by("stablehlo.select")) return read_selection(x, sense);
  if (x.made_by("stablehlo.convert"))
    return keeps_flags(x.operand(0).value.dtype(), x.value.dtype()) && read(x.operand(0), sense);
  if ((is_bool && x.made_by(seen_if ? "stablehlo.and" : "stablehlo.or")) ||
      (sense.hidden < 0 && x.made_by("stablehlo.add"))) {
    return read_both(x.operand(0), sense, x.operand(1), sense);
  }
  if (is_bool && x.made_by("stablehlo.not")) return read(x.operand(0), {sense.hidden, sense.seen});
  if (!x.made_by("stablehlo.compare")) return false;
  const std::string_view direction = direction_of(*x.maker());
  if (direction == "EQ" || direction == "NE")
    return read_equality(x, (direction == "EQ") == seen_if);
  const bool ascends = (direction[0] == 'L') == seen_if;
  const Source low = x.operand(ascends ? 0 : 1);
  const Source high = x.operand(ascends ? 1 : 0);
  const bool strict = (direction[1] == 'T') == seen_if;
  if (read_order(low, high, strict)) return true;
  const bool may_be_causal = !strict && scores_[kOfQueries] == scores_[kOfKeys] &&
                             !x.has(kOfHeads) && !low.has(kOfQueries) && !high.has(kOfKeys) &&
                             !(linear(low) && linear(high));
  if (may_be_causal) guessed_.push_back({x, seen_if});
  return may_be_causal;
}

// For each of `ids`, one more than the first place among `keys` that has it, or else -1. Ids of any
// width so become 32-bit ones that are not 0.
Value first_equal(Value ids, Value keys) {
  const Dims pairs{ids.size(0), ids.size(1), keys.size(1)};
  const Value same =
      eq(broadcast_in_dim(ids, pairs, {0, 1}), broadcast_in_dim(keys, pairs, {0, 2}));
  const Value first = reduce_min(select(same, iota_like(same, 2) + 1, highest(DType::I32)), {2});
  return select(eq(first, highest(DType::I32)), -1, first);
}

void MaskReader::add_ids(Mask& mask) const {
  if (conditions_.empty() && segments_.empty()) return;
  Builder& builder = (segments_.empty() ? conditions_[0].source : segments_[0]).value.builder();
  mask.query_ids = full(builder, {DType::I32, take(scores_, {kOfBatch, kOfQueries})}, 1);
  mask.key_ids = full(builder, {DType::I32, take(scores_, {kOfBatch, kOfKeys})}, 1);
  if (!segments_.empty()) {
    const Value keys = segments_[1].along(scores_, {kOfBatch, kOfKeys});
    mask.query_ids = first_equal(segments_[0].along(scores_, {kOfBatch, kOfQueries}), keys);
    mask.key_ids = first_equal(keys, keys);
  }
  for (const auto& [source, seen_if] : conditions_) {
    const bool of_query = source.has(kOfQueries);
    const Value holds = source.along(scores_, {kOfBatch, of_query ? kOfQueries : kOfKeys});
    Value& ids = of_query ? mask.query_ids : mask.key_ids;
    ids = select(seen_if ? holds : ~holds, ids, of_query ? -1 : 0);
  }
}

Value MaskReader::guesses_hold(const Mask& mask) const {
  const Dims roles{kOfBatch, kOfQueries, kOfKeys};
  Value wrong;
  for (const auto& [source, seen_if] : guessed_) {
    const Value holds = source.along(scores_, roles);
    const Value differs = (seen_if ? holds : ~holds) ^ (iota_like(holds, 2) <= iota_like(holds, 1));
    wrong = wrong ? wrong | differs : differs;
  }
  if (mask.query_ids) {
    wrong = wrong & eq(broadcast_in_dim(mask.query_ids, wrong.dims(), {0, 1}),
                       broadcast_in_dim(mask.key_ids, wrong.dims(), {0, 2}));
  }
  return ~any(wrong, range(3));
}

}  // namespace

Mask Mask::of(Translation& translation, Value given, const Dims& scores) {
  require(given.rank() <= 4 && broadcast_shapes(given.dims(), scores) == scores,
          "the mask of shape ", given.dims(), " cannot be broadcast to ", scores);
  Mask mask{.rest = reshape(given, concat(Dims(4 - given.rank(), 1), given.dims()))};
  if (std::min(scores[kOfQueries], scores[kOfKeys]) < policy::kFewestKernelTokens) return mask;
  MaskReader reader(translation, scores);
  const bool understood = reader.read(Source(mask.rest, range(4)).plain(),
                                      given.dtype() == DType::Bool ? kSeenIfTrue : kAdded);
  if (!understood && !reader.band.before && !reader.band.after) return mask;
  for (uint32_t index : reader.scalars) translation.assume_scalar(index);
  mask.band = reader.band;
  if (!understood) return mask;
  Mask plain{.band = reader.band};
  reader.add_ids(plain);
  if (!reader.has_guessed()) return plain;
  mask.likely_holds = reader.guesses_hold(plain);
  plain.band.after = std::min<int64_t>(plain.band.after.value_or(0), 0);
  mask.likely = std::make_shared<const Mask>(plain);
  return mask;
}

}  // namespace torch_tpu::ops
