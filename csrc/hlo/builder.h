// Collects instructions and prints them as a StableHLO module. hlo/ops.h has the checked ops.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hlo/folding.h"
#include "hlo/type.h"

namespace torch_tpu::hlo {

class Builder;

/// A tensor in the program being built. A default-constructed one is absent.
class Value {
 public:
  Value() = default;
  explicit operator bool() const { return builder_ != nullptr; }

  Builder& builder() const;
  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& dims() const { return type().dims; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return type().numel(); }
  /// Negative axes count from the end.
  int64_t size(int64_t axis) const;
  /// Its place among its builder's values, in the order of their making.
  uint32_t id() const { return id_; }

 private:
  friend class Builder;
  Value(Builder* builder, uint32_t id) : builder_(builder), id_(id) {}

  Builder* builder_ = nullptr;
  uint32_t id_ = 0;
};

using Values = std::vector<Value>;

struct Instruction;

struct Region {
  Values arguments;
  std::vector<const Instruction*> body;
  Values results;
};

struct Instruction {
  std::string_view op;  // a literal, such as "stablehlo.add"
  Values operands;
  std::string attributes;
  std::vector<Region> regions;
  /// What `attributes` says, for rewrites. Where there are `amounts`, the three say all of it.
  Dims axes;                // of an op that has one list of them
  std::vector<Dims> lists;  // the other numbers that do not depend on sizes
  Dims amounts;             // those that may: a constant's bits, or a slice's starts, say
  Dims entries;             // the bits of a table's elements, which may too
  bool elementwise = false;
  Values results;
  uint32_t location = 0;

  bool among(const std::vector<bool>& needed) const;
  /// Its operands, and every value that is used within its regions.
  Values uses() const;
};

class Builder {
 public:
  Builder() = default;
  Builder(Builder&&) = delete;
  ~Builder() = default;

  Value parameter(Type type, std::string attributes = {});

  /// The name that XLA shows for the instructions that follow. Any text is safe.
  void set_location(std::string_view name);
  const std::string& location_of(const Instruction& instruction) const {
    return locations_[instruction.location];
  }

  /// Appends an instruction unchecked.
  const Values& emit(Instruction instruction, std::vector<Type> result_types);
  Value emit(std::string_view op, Values operands, Type result, std::string attributes = {});

  Region region(const std::vector<Type>& arguments,
                const std::function<Values(const Values&)>& body);

  /// Runs `make` at the top of the function, so that its result can be used anywhere.
  Value in_prologue(const std::function<Value()>& make);

  /// Lengthens a rank-1 parameter whose only uses are slices, and returns its former length.
  int64_t extend(Value parameter, int64_t elements);

  /// The instruction that made `value`, if it is an `op`.
  const Instruction* made_by(Value value, std::string_view op) const;
  /// The same for any op. Null for an argument.
  const Instruction* maker(Value value) const { return values_[value.id_].instruction; }

  const Folding& folding(Value value) const { return values_[value.id_].folding; }
  /// Says that it is one of the user's tensors, and no part of a lowering.
  void mark_as_tensor(Value value);

  /// Leaves `facts` about a value for the lowerings that use it, which may then do less work.
  void annotate(Value value, std::string topic, Values facts);
  /// Empty if there are none on that topic.
  Values annotation(Value value, std::string_view topic) const;

  /// Adds the text of functions that instructions call, unless it is there already.
  void add_functions(const std::string& text) { functions_.insert(text); }
  const std::set<std::string>& functions() const { return functions_; }

  /// Makes a call of each needed instruction that is an `op`. `callee` is given which values are
  /// needed, and gives the call's attributes.
  void call_instead(
      std::string_view op, const Values& results,
      const std::function<std::string(const Instruction&, const std::vector<bool>&)>& callee);
  /// Has every use of the values of these ids, also among `results`, use others that were made
  /// later at the top level, and that do not depend on them.
  Values substitute(const std::map<uint32_t, Value>& replacements, Values results);

  /// Gives an instruction at the top level another operand, which `make` makes just before it.
  void replace_operand(const Instruction& instruction, size_t index,
                       const std::function<Value()>& make);

  uint32_t value_count() const { return values_.size(); }
  /// The parameters, every instruction, and `results`.
  Region function(const Values& results) const;
  /// For each value's id, whether `results` need it.
  std::vector<bool> needed(const Values& results) const;

  /// The module, without the instructions that `results` do not need.
  std::string text(const Values& results) const;

 private:
  friend class Value;
  class Printer;

  struct Definition {
    Type type;
    const Instruction* instruction;
    Folding folding;
    std::string topic;
    Values facts;
  };

  Value define(Type type, const Instruction* instruction);

  std::deque<Definition> values_;
  std::deque<Instruction> instructions_;
  std::vector<std::pair<Value, std::string>> parameters_;
  std::vector<const Instruction*> prologue_, main_;
  std::vector<const Instruction*>* block_ = &main_;
  std::set<std::string> functions_;
  std::vector<std::string> locations_{""};
  std::map<std::string, uint32_t> location_numbers_{{"", 0}};
  uint32_t location_ = 0;
};

/// `text` as an MLIR string literal.
std::string quoted(std::string_view text);

}  // namespace torch_tpu::hlo
