#include "runtime/kernel_library.h"

#include "ops/kernels.h"

namespace torch_tpu::runtime {
namespace {

std::string json_types(const hlo::Values& values) {
  std::string text;
  for (hlo::Value x : values)
    text += str(text.empty() ? "[\"" : ", [\"", mlir_name(x.dtype()), "\", ", x.dims(), ']');
  return str('[', text, ']');
}

std::string request_for(const hlo::Instruction& call, const std::vector<bool>& needed,
                        const ops::Target& target, bool interpret) {
  hlo::Dims wanted;
  for (hlo::Value result : call.results) wanted.push_back(needed[result.id()] ? 1 : 0);
  return str('{', call.attributes.substr(call.attributes.find('\n') + 1), R"(, "operands": )",
             json_types(call.operands), R"(, "wanted": )", wanted, R"(, "results": )",
             json_types(call.results), R"(, "chip": ")", target.chip, R"(", "interpret": )",
             interpret ? "true" : "false", '}');
}

bool interprets(Purpose purpose) {
  return kernel_mode() == KernelMode::Interpret && purpose == Purpose::Run;
}

std::string callee(const std::string& name) { return str("callee = @", name, "_main"); }

Source program_of(const hlo::Instruction& call, const std::string& name, const std::string& text) {
  hlo::Builder builder;
  builder.add_functions(text);
  hlo::Instruction alone{.op = "func.call", .attributes = callee(name)};
  for (hlo::Value x : call.operands) alone.operands.push_back(builder.parameter(x.type()));
  std::vector<hlo::Type> types;
  for (hlo::Value x : call.results) types.push_back(x.type());
  return {builder.text(builder.emit(std::move(alone), types)), call.operands.size()};
}

}  // namespace

KernelMaker& kernel_maker() {
  static auto& maker = *new KernelMaker;  // its functions must not be destroyed after Python
  return maker;
}

std::atomic<KernelMode>& kernel_mode() {
  static std::atomic mode = KernelMode::Auto;
  return mode;
}

// Only this process remembers an Error, which may be of its own making.
std::string KernelLibrary::remembered(const std::string& key,
                                      const std::function<std::string()>& find) {
  const std::string whole = str("kernel\n", kernel_maker().identity(), '\n', key);
  const Digest digest = Digest().add(whole);
  std::unique_lock lock(mutex_);
  const Answer* known = answers_.find(digest);
  Answer answer = known == nullptr ? Answer{} : *known;
  lock.unlock();
  if (known == nullptr) {
    const DiskCache* cache = compiler_.cache();
    std::optional<std::string> saved = cache == nullptr ? std::nullopt : cache->find(whole);
    try {
      answer.text = saved ? std::move(*saved) : find();
      if (cache != nullptr && !saved) cache->store(whole, answer.text);
    } catch (const Error& error) {
      answer = {error.what(), true};
    }
    lock.lock();
    answers_.insert(digest, answer);
  }
  require(!answer.failed, answer.text);
  return answer.text;
}

std::string KernelLibrary::first_that_compiles(const std::vector<std::string>& requests,
                                               const std::string& name,
                                               const hlo::Instruction& call, bool compiles) const {
  std::string refusal;
  for (const std::string& request : requests) {
    std::string text = kernel_maker().functions(request, name);
    refusal = compiles ? compiler_.refusal(program_of(call, name, text)) : "";
    if (refusal.empty()) return text;
  }
  fail("it did not compile: ", refusal);
}

void KernelLibrary::link(hlo::Builder& builder, const hlo::Values& results,
                         const ops::Target& target, Purpose purpose) {
  // Blocks that are too large for the chip's fast memory are refused, at the cost of seconds.
  const bool compiles = purpose == Purpose::Run && target.runs_mosaic;
  builder.call_instead(
      ops::kKernelCall, results,
      [&](const hlo::Instruction& call, const std::vector<bool>& needed) {
        const std::vector<std::string> requests =
            kernel_maker().with_blocks(request_for(call, needed, target, interprets(purpose)));
        std::string key = compiles ? "compiled\n" : "";
        for (const std::string& request : requests) key += request + '\n';
        const std::string name = "kernel" + Digest().add(requests.at(0)).hex();
        try {
          builder.add_functions(
              remembered(key, [&] { return first_that_compiles(requests, name, call, compiles); }));
        } catch (const Error& error) {
          throw ops::KernelRefused(ops::kernel_kind(call), error.what(), true);
        }
        return callee(name);
      });
}

// Gives what is wrong with it, if it runs at all.
std::string KernelLibrary::try_kind(const std::string& kind, const ops::Target& target) {
  const ops::Trial trial = ops::kernel_trials().at(kind);
  const ops::Operation operation{.name = "the trial of " + kind,
                                 .lower = [trial](ops::Op& op) { return hlo::Values{trial(op)}; }};
  ops::Translation translation(target);
  const hlo::Values results = lower_alone(operation, translation);
  try {
    link(translation.builder(), results, target, Purpose::Run);
  } catch (const ops::KernelRefused& refused) {
    fail(refused.what());
  }
  const auto program = compiler_.compile({translation.builder().text(results)});
  const auto launch = program->executable.launch(client_.devices()[0], {}, {}, 1);
  launch.done.wait();
  std::byte agrees{};
  launch.outputs[0].read({&agrees, 1});
  return agrees == std::byte{} ? "its values differ from the reference's on a small input" : "";
}

std::string KernelLibrary::obstacle(const std::string& kind, const ops::Target& target,
                                    Purpose purpose) {
  if (kernel_mode() == KernelMode::Off) return "TORCH_TPU_KERNELS is off";
  if (!target.runs_mosaic && !interprets(purpose)) return "only a TPU runs it";
  if (kernel_maker().identity().empty())
    throw ops::KernelRefused(kind, "JAX is not installed, which the `tpu` extra brings", true);
  if (purpose == Purpose::Price) return "";
  std::string fault;
  try {
    fault = remembered(str("trial\n", kind, interprets(purpose) ? " interpreted" : ""),
                       [&] { return try_kind(kind, target); });
  } catch (const Error& error) {
    fault = error.what();
  }
  if (!fault.empty()) throw ops::KernelRefused(kind, fault, true);
  return "";
}

}  // namespace torch_tpu::runtime
