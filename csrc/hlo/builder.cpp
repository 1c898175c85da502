#include "hlo/builder.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "hlo/placement.h"

namespace torch_tpu::hlo {
namespace {

using Block = std::vector<const Instruction*>;

class BlockScope {
 public:
  BlockScope(Block*& current, Block& block)
      : current_(current), outer_(std::exchange(current, &block)) {}
  BlockScope(BlockScope&&) = delete;
  ~BlockScope() { current_ = outer_; }

 private:
  Block*& current_;
  Block* outer_;
};

void mark(std::vector<bool>& needed, const Region& region) {
  for (Value result : region.results) needed[result.id()] = true;
  for (const Instruction* instruction : std::views::reverse(region.body)) {
    if (!instruction->among(needed)) continue;
    for (Value operand : instruction->operands) needed[operand.id()] = true;
    for (const Region& inner : instruction->regions) mark(needed, inner);
  }
}

}  // namespace

bool Instruction::among(const std::vector<bool>& needed) const {
  return std::ranges::any_of(results, [&](Value result) { return needed[result.id()]; });
}

Values Instruction::uses() const {
  Values used = operands;
  for (const Region& region : regions) {
    used.insert(used.end(), region.results.begin(), region.results.end());
    for (const Instruction* inner : region.body)
      std::ranges::copy(inner->uses(), std::back_inserter(used));
  }
  return used;
}

Builder& Value::builder() const {
  require(builder_ != nullptr, "expected a tensor, but got None");
  return *builder_;
}

const Type& Value::type() const { return builder().values_[id_].type; }

int64_t Value::size(int64_t axis) const {
  require<Error::Kind::Index>(axis >= -rank() && axis < rank(), "Dimension ", axis,
                              " is out of range for a tensor of shape ", dims());
  return dims()[axis < 0 ? axis + rank() : axis];
}

Value Builder::define(Type type, const Instruction* instruction) {
  int64_t bytes = byte_size(type.dtype);
  for (int64_t dim : type.dims) {
    require(dim >= 0, "negative dimension in shape ", type.dims);
    require(!__builtin_mul_overflow(bytes, dim, &bytes), "shape ", type.dims, " overflows");
  }
  const Folding folding = Folding::of(type, instruction);
  values_.push_back({std::move(type), instruction, folding});
  return {this, static_cast<uint32_t>(values_.size() - 1)};
}

Value Builder::parameter(Type type, std::string attributes) {
  return parameters_.emplace_back(define(std::move(type), nullptr), std::move(attributes)).first;
}

void Builder::set_location(std::string_view name) {
  const auto [entry, is_new] = location_numbers_.try_emplace(std::string(name), locations_.size());
  location_ = entry->second;
  if (is_new) locations_.emplace_back(name);
}

const Values& Builder::emit(Instruction instruction, std::vector<Type> result_types) {
  for (Value operand : instruction.operands) {
    require(&operand.builder() == this, instruction.op, ": an operand is from another program");
  }
  Instruction& stored = instructions_.emplace_back(std::move(instruction));
  stored.location = location_;
  for (Type& type : result_types) stored.results.push_back(define(std::move(type), &stored));
  block_->push_back(&stored);
  return stored.results;
}

Value Builder::emit(std::string_view op, Values operands, Type result, std::string attributes) {
  return emit({.op = op, .operands = std::move(operands), .attributes = std::move(attributes)},
              {std::move(result)})[0];
}

Region Builder::region(const std::vector<Type>& arguments,
                       const std::function<Values(const Values&)>& body) {
  Region region;
  for (const Type& type : arguments) region.arguments.push_back(define(type, nullptr));
  const BlockScope scope(block_, region.body);
  region.results = body(region.arguments);
  return region;
}

Value Builder::in_prologue(const std::function<Value()>& make) {
  const BlockScope scope(block_, prologue_);
  return make();
}

int64_t Builder::extend(Value parameter, int64_t elements) {
  int64_t& length = values_[parameter.id_].type.dims.at(0);
  return std::exchange(length, length + elements);
}

const Instruction* Builder::made_by(Value value, std::string_view op) const {
  const Instruction* instruction = values_[value.id_].instruction;
  return instruction != nullptr && instruction->op == op ? instruction : nullptr;
}

void Builder::mark_as_tensor(Value value) {
  Folding::Source& source = values_[value.id_].folding.source;
  source = std::max(source, Folding::Source::Tensor);
}

void Builder::annotate(Value value, std::string topic, Values facts) {
  values_[value.id_].topic = std::move(topic);
  values_[value.id_].facts = std::move(facts);
}

Values Builder::annotation(Value value, std::string_view topic) const {
  return values_[value.id_].topic == topic ? values_[value.id_].facts : Values{};
}

void Builder::call_instead(
    std::string_view op, const Values& results,
    const std::function<std::string(const Instruction&, const std::vector<bool>&)>& callee) {
  const std::vector<bool> wanted = needed(results);
  for (Instruction& instruction : instructions_) {
    if (instruction.op != op || !instruction.among(wanted)) continue;
    instruction.attributes = callee(instruction, wanted);
    instruction.op = "func.call";
  }
}

void Builder::replace_operand(const Instruction& instruction, size_t index,
                              const std::function<Value()>& make) {
  const auto owned =
      std::ranges::find(instructions_, &instruction, [](auto& each) { return &each; });
  std::vector<const Instruction*> made;
  {
    const BlockScope scope(block_, made);
    Instruction& user = *owned;
    user.operands[index] = make();
  }
  main_.insert(std::ranges::find(main_, &instruction), made.begin(), made.end());
}

Values Builder::substitute(const std::map<uint32_t, Value>& replacements, Values results) {
  const auto replace = [&](Values& values) {
    for (Value& value : values) {
      if (const auto found = replacements.find(value.id_); found != replacements.end())
        value = found->second;
    }
  };
  replace(results);
  for (Instruction& instruction : instructions_) {
    replace(instruction.operands);
    for (Region& region : instruction.regions) replace(region.results);
  }

  // Each instruction keeps its place, unless an earlier one now uses it.
  std::set<const Instruction*> unplaced(main_.begin(), main_.end());
  std::vector<std::pair<const Instruction*, Values>> waiting;
  const auto visit = [&](const Instruction* instruction) {
    if (unplaced.erase(instruction) > 0) waiting.emplace_back(instruction, instruction->uses());
  };
  for (const Instruction* next : std::exchange(main_, {})) {
    for (visit(next); !waiting.empty();) {
      Values& unseen = waiting.back().second;
      if (unseen.empty()) {
        main_.push_back(waiting.back().first);
        waiting.pop_back();
        continue;
      }
      const Value used = unseen.back();
      unseen.pop_back();
      visit(maker(used));
    }
  }
  return results;
}

Region Builder::function(const Values& results) const {
  Region function{.body = prologue_, .results = results};
  function.body.insert(function.body.end(), main_.begin(), main_.end());
  for (const auto& [parameter, attributes] : parameters_) function.arguments.push_back(parameter);
  return function;
}

std::vector<bool> Builder::needed(const Values& results) const {
  std::vector<bool> needed(values_.size());
  mark(needed, function(results));
  return needed;
}

// Uses MLIR's generic syntax, which does not change between StableHLO versions.
class Builder::Printer {
 public:
  explicit Printer(const Builder& builder) : builder_(builder), numbers_(builder.values_.size()) {}

  std::string module(const Values& results) && {
    needed_ = builder_.needed(results);
    for (size_t i = 1; i < builder_.locations_.size(); ++i) {
      write("#loc", i, " = loc(", hlo::quoted(builder_.locations_[i]), ")\n");
    }
    write("module @torch_tpu {\nfunc.func public @main(");
    list(builder_.parameters_, [&](const auto& parameter) {
      declare(parameter.first);
      if (!parameter.second.empty()) write(" {", parameter.second, '}');
    });
    write(") -> (");
    list(results, [&](Value result) {
      write(result.type());
      if (is_on_host(result)) write(" {", kOnHost, '}');
    });
    write(") {\n");
    block(builder_.prologue_);
    block(builder_.main_);
    terminator("func.return", results);
    write("}\n");
    for (const std::string& functions : builder_.functions_) write(functions, '\n');
    write("}\n");
    return std::move(out_);
  }

 private:
  template <typename... Parts>
  void write(const Parts&... parts) {
    using torch_tpu::append;
    (append(out_, parts), ...);
  }

  void list(const auto& items, const auto& write_item) {
    bool first = true;
    for (const auto& item : items) {
      if (!std::exchange(first, false)) write(", ");
      write_item(item);
    }
  }

  // Values are numbered as they appear, so that the text does not depend on what was left out.
  uint32_t number(Value value) {
    uint32_t& given = numbers_[value.id_];
    if (given == 0) given = ++numbered_;
    return given;
  }

  void declare(Value value) { write('%', number(value), ": ", value.type()); }
  void names(const Values& values) {
    list(values, [&](Value value) { write('%', number(value)); });
  }
  void types(const Values& values) {
    write('(');
    list(values, [&](Value value) { write(value.type()); });
    write(')');
  }

  void terminator(std::string_view op, const Values& results) {
    write("  \"", op, "\"(");
    names(results);
    write(") : ");
    types(results);
    write(" -> ()\n");
  }

  void region(const Region& region) {
    write("{\n  ^bb0(");
    list(region.arguments, [&](Value argument) { declare(argument); });
    write("):\n");
    block(region.body);
    terminator("stablehlo.return", region.results);
    write("  }");
  }

  void block(const Block& body) {
    for (const Instruction* instruction : body) {
      if (!instruction->among(needed_)) continue;
      write("  ");
      names(instruction->results);
      write(" = \"", instruction->op, "\"(");
      names(instruction->operands);
      write(')');
      if (!instruction->regions.empty()) {
        write(" (");
        list(instruction->regions, [&](const Region& inner) { region(inner); });
        write(')');
      }
      if (!instruction->attributes.empty()) write(" {", instruction->attributes, '}');
      write(" : ");
      types(instruction->operands);
      write(" -> ");
      types(instruction->results);
      if (instruction->location != 0) write(" loc(#loc", instruction->location, ')');
      write('\n');
    }
  }

  const Builder& builder_;
  std::vector<bool> needed_;
  std::vector<uint32_t> numbers_;
  uint32_t numbered_ = 0;
  std::string out_;
};

std::string Builder::text(const Values& results) const { return Printer(*this).module(results); }

std::string quoted(std::string_view text) {
  std::string out = "\"";
  for (const unsigned char c : text) {
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
      out += static_cast<char>(c);
    } else {
      constexpr std::string_view kDigits = "0123456789ABCDEF";
      out += {'\\', kDigits[c >> 4], kDigits[c & 15]};
    }
  }
  return out + '"';
}

}  // namespace torch_tpu::hlo
