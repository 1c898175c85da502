#include "strict_plugin/program.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/protobuf.h"
#include "hlo/staged_sums.h"
#include "pjrt/cpu_options.h"
#include "strict_plugin/client.h"
#include "strict_plugin/rewriting.h"
#include "strict_plugin/rules.h"
#include "strict_plugin/settings.h"

namespace torch_tpu::strict {
namespace {

constexpr int64_t kLeastCodeBytes = 1'100'000;

enum Serialized : uint8_t { kTopology = 1, kText, kInner, kDonated, kReplica, kQuick };

std::vector<protobuf::Field> numbered(uint64_t number, std::string_view message) {
  std::vector<protobuf::Field> found = protobuf::fields(message);
  std::erase_if(found, [&](const protobuf::Field& field) { return field.number != number; });
  return found;
}

protobuf::Field last(uint64_t number, std::string_view message) {
  const auto found = numbered(number, message);
  return found.empty() ? protobuf::Field{} : found.back();
}

// Of a CompileOptionsProto.
struct CompileOptions {
  explicit CompileOptions(std::string_view proto) : tupled(last(2, proto).value != 0) {
    const std::string_view build = last(3, proto).bytes;
    require(last(4, build).value > 0 && last(5, build).value == 1,
            "compile options need a count of replicas, and one partition");
    for (const auto& id : numbered(1, last(3, last(9, build).bytes).bytes))
      replicas.push_back(static_cast<int64_t>(id.value));
    require(last(4, build).value == std::max<size_t>(replicas.size(), 1),
            "every replica needs a device");
    const uint64_t level = last(24, build).value;
    is_quick = level == static_cast<uint64_t>(pjrt::Effort::O1);
    require(level == 0 || is_quick, "libtpu has not been seen to take the level ", level);
    for (const auto& entry : numbered(7, proto)) {
      const std::string name(last(1, entry.bytes).bytes);
      require(!told_to_fail("option", name), "no such option, as STRICT_PLUGIN_FAIL asks: ", name);
      // The CPU's compiler judges the names of the others.
      if (name.starts_with("xla_tpu_") || name.starts_with("xla_enable_async_")) continue;
      const protobuf::Field given = protobuf::fields(last(2, entry.bytes).bytes).at(0);
      if (given.number == 1) overrides.emplace_back(name, std::string(given.bytes));
      if (given.number == 2) overrides.emplace_back(name, given.value != 0);
      if (given.number == 3) overrides.emplace_back(name, static_cast<int64_t>(given.value));
    }
  }

  bool tupled, is_quick;
  std::vector<int64_t> replicas;
  pjrt::Options overrides = pjrt::cpu_compile_options();
};

}  // namespace

std::shared_ptr<Program> Program::compile(const Topology& topology, const pjrt::Client* cpu,
                                          std::string_view text, std::string_view options) {
  CompileOptions given(options);
  const Module module(text);
  check_rules(module, given.tupled);
  for (const char* step : {"compile", given.is_quick ? "quick" : "final"}) {
    while (held(step, text)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    require(!told_to_fail(step, text), "the compile failed, as STRICT_PLUGIN_FAIL asks");
  }
  if (given.is_quick)
    std::ranges::copy(pjrt::quick_cpu_compile_options(text), std::back_inserter(given.overrides));
  auto program =
      std::make_shared<Program>(topology.name(), std::string(text), module.donated, given.replicas);
  program->is_quick = given.is_quick;
  if (given.is_quick) program->more_temporaries = number_setting("STRICT_PLUGIN_QUICK_MEMORY", 0);
  std::vector<int64_t> places;
  for (int64_t id : given.replicas) places.push_back(topology.other_order(id));
  if (words_of(module).contains("@tpu_custom_call")) {
    require(cpu == nullptr, "the strict plugin cannot run a Mosaic kernel");
    return program;
  }
  if (cpu == nullptr) cpu = &cpu_client(places.empty() ? 1 : topology.devices);
  std::string safe = safe_for_the_cpu(module);
  for (size_t at = 0; (at = safe.find("mhlo.memory_kind", at)) != safe.npos;)
    safe.replace(at, 4, "none");
  if (rounds()) safe = rounded_as_on_a_chip(Module(safe));
  safe = hlo::with_staged_sums(safe);
  program->inner = cpu->compile(safe, pjrt::compile_options(given.overrides, false, places));
  const int64_t needed = program->memory().total();
  require<Error::Kind::OutOfMemory>(
      needed <= topology.memory_limit(),
      "CompileTimeHbmOom: ran out of memory in memory space hbm. Used ", needed, " of ",
      topology.memory_limit(), " bytes");
  return program;
}

std::shared_ptr<Program> Program::load(const Topology& topology, const pjrt::Client& cpu,
                                       std::string_view serialized) {
  auto program = std::make_shared<Program>(std::string(last(kTopology, serialized).bytes),
                                           std::string(last(kText, serialized).bytes));
  require(Topology::named(program->topology_name).layout() == topology.layout(),
          "the executable was compiled for the topology ", program->topology_name, ", and not for ",
          topology.name());
  for (const protobuf::Field& field : protobuf::fields(serialized)) {
    if (field.number == kDonated) program->donated.push_back(static_cast<int64_t>(field.value));
    if (field.number == kQuick) program->is_quick = true;
    if (field.number == kReplica) program->replicas.push_back(static_cast<int64_t>(field.value));
  }
  program->inner = cpu.load(last(kInner, serialized).bytes);
  return program;
}

std::string Program::serialize() const {
  std::string bytes =
      protobuf::bytes_field(kTopology, topology_name) + protobuf::bytes_field(kText, text);
  if (inner) bytes += protobuf::bytes_field(kInner, inner.executable().serialize());
  if (is_quick) bytes += protobuf::number_field(kQuick, 1);
  for (int64_t index : donated) bytes += protobuf::number_field(kDonated, index);
  for (int64_t id : replicas) bytes += protobuf::number_field(kReplica, id);
  return bytes;
}

pjrt::MemoryUse Program::memory() const {
  pjrt::MemoryUse use = inner ? inner.executable().memory_use() : pjrt::MemoryUse{};
  use.code = std::max(use.code, kLeastCodeBytes);
  use.temporaries += more_temporaries;
  return use;
}

}  // namespace torch_tpu::strict
