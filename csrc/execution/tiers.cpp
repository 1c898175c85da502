#include "execution/tiers.h"

#include "base/interruption.h"
#include "execution/executor.h"
#include "runtime/memory_pressure.h"

namespace torch_tpu::execution {
namespace {

bool (*wants_determinism)() = [] { return false; };

std::shared_ptr<const LoadedProgram> compile_with_room(const Source& source, Awaited awaited) {
  const Runtime& runtime = Runtime::get();
  if (runtime.client().platform_name() == "cpu" && mappings_run_short(source.text))
    forget_programs();
  return runtime.compiler().compile(source, awaited);
}

bool is_ready(const BackgroundCompile& compile) {
  return compile.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// Null if the final code may do better: it may need less memory, say.
std::shared_ptr<const LoadedProgram> quick_code(Source source, const Device& device) {
  source.tier = Tier::Quick;
  try {
    auto loaded = compile_with_room(source, Awaited::Yes);
    return loaded->memory.total() <= device.memory_bytes ? loaded : nullptr;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

void set_determinism_query(bool (*query)()) { wants_determinism = query; }

// The tiers round differently, and the ranks of a job must stay equal to the bit. Only for a
// program with collectives do they meet, and so can switch at the same launch.
bool has_tiers(bool has_collectives) {
  return Runtime::get().compiler().has_tiers() && !wants_determinism() &&
         (has_collectives || !has_process_group());
}

void start_final_tier(Code& code) {
  code.tiers.final = compile_in_background(
      [source = code.source] { return compile_with_room(source, Awaited::No); });
}

void load_first_tier(Code& code, bool may_be_quick, const Device& device) {
  Tiers& tiers = code.tiers;
  tiers.is_quick = false;
  may_be_quick &= has_tiers(!code.source.replicas.empty());
  if (tiers.final && (!may_be_quick || is_ready(*tiers.final))) {
    wait_interruptibly(*tiers.final);
    try {
      code.loaded = std::exchange(tiers.final, nullptr)->get();
      return;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): as if it had not been foreseen
    }
  }
  if (may_be_quick) {
    code.loaded = Runtime::get().compiler().find_cached(code.source);
    if (code.loaded) return;
    code.loaded = quick_code(code.source, device);
    tiers.is_quick = code.loaded != nullptr;
    if (tiers.is_quick) return;
  }
  code.loaded = compile_with_room(code.source, Awaited::Yes);
}

bool advance_tier(Lock& lock, const Program& program, const Device& device) {
  Code& code = *program.code;
  Tiers& tiers = code.tiers;
  if (!tiers.is_quick || tiers.has_failed || tiers.ready) return true;
  const bool has_collectives = !code.source.replicas.empty();
  tiers.needs_final |= !has_tiers(has_collectives);
  if (!tiers.final && (tiers.needs_final || --tiers.launches_until_final <= 0))
    start_final_tier(code);
  if (!tiers.final) return true;
  if (const auto final = tiers.final; !is_ready(*final)) {
    if (!tiers.needs_final) return true;
    const Unlocked unlocked(lock);
    wait_interruptibly(*final);
    return false;
  }
  try {
    const auto& loaded = tiers.final->get();
    require(loaded->memory.total() <= device.memory_bytes, "it would need ", loaded->memory.total(),
            " bytes, and the device has ", device.memory_bytes);
    tiers.ready = loaded;
  } catch (const Error& error) {
    tiers.has_failed = true;
    report({"warning", str(*program.name, " stays on its quick code, which is slower, since its ",
                           "final code could not be compiled: ", error.what())});
  }
  std::string().swap(code.source.text);
  if (!has_collectives) switch_to_final_tier(code);
  return true;
}

void switch_to_final_tier(Code& code) {
  if (code.tiers.ready) code.loaded = std::exchange(code.tiers, {}).ready;
}

}  // namespace torch_tpu::execution
