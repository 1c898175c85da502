// Derives each lowering's in-place, out= and _foreach_ forms from the schemas.
#include "device/dispatch/registration.h"

#include <algorithm>
#include <map>

#include "device/dispatch/fallback.h"
#include "device/dispatch/foreach.h"

namespace torch_tpu::device {
namespace {

using Overloads = std::multimap<std::string, c10::OperatorHandle>;

Overloads all_overloads() {
  Overloads overloads;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    // A kernel for an op that is only CompositeImplicit would silently take its gradient away.
    if (op && (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
               !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd))) {
      overloads.emplace(name.name, *op);
    }
  }
  return overloads;
}

std::vector<c10::OperatorHandle> named(const Overloads& overloads, const std::string& name) {
  std::vector<c10::OperatorHandle> found;
  for (auto [it, end] = overloads.equal_range(name); it != end; ++it) found.push_back(it->second);
  std::ranges::sort(found, {}, [](const auto& op) { return op.schema().overload_name(); });
  return found;
}

// Whether `form` takes the arguments of `base` and then `outputs` out= tensors.
bool extends(const c10::FunctionSchema& form, const c10::FunctionSchema& base, size_t outputs) {
  const auto& arguments = form.arguments();
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return *a.real_type() == *b.real_type() && !a.is_out();
  };
  return arguments.size() == base.arguments().size() + outputs &&
         std::ranges::equal(std::span(arguments).first(base.arguments().size()), base.arguments(),
                            same) &&
         std::ranges::all_of(std::span(arguments).last(outputs), &c10::Argument::is_out);
}

// None if this release of torch lacks the op, or has made it CompositeImplicit.
std::vector<Kernel> forms_of(const Overloads& overloads, const std::string& name,
                             const ops::Lowering& lowering) {
  const size_t dot = name.find('.');
  const std::string base = name.substr(0, dot);
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto siblings = named(overloads, base);
  const auto op = std::ranges::find(siblings, overload,
                                    [](const auto& each) { return each.schema().overload_name(); });
  if (op == siblings.end()) return {};
  const auto binding = std::make_shared<const Binding>(*op, lowering);
  const c10::FunctionSchema& schema = op->schema();
  if (schema.is_mutable({c10::SchemaArgType::input, 0}))
    return {{binding, *op, Kernel::Form::InPlace}};

  std::vector<Kernel> kernels{{binding, *op, Kernel::Form::Functional}};
  for (const c10::OperatorHandle& form : named(overloads, base + '_')) {
    if (extends(form.schema(), schema, 0))
      kernels.emplace_back(binding, form, Kernel::Form::InPlace);
  }
  for (const c10::OperatorHandle& form : siblings) {
    // A generated out= form calls the functional one, and knows what to do with absent results.
    if (extends(form.schema(), schema, schema.returns().size()) &&
        !form.hasTag(at::Tag::generated)) {
      kernels.emplace_back(binding, form, Kernel::Form::Out);
    }
  }
  return kernels;
}

std::string foreach_name(const Kernel& kernel) {
  const std::string name = kernel.op().schema().name().substr(std::string_view("aten::").size());
  if (name == "norm") return {};
  return "aten::_foreach_" + (name == "linalg_vector_norm" ? "norm" : name);
}

}  // namespace

torch::Library& library(torch::Library::Kind kind, const char* name,
                        std::optional<c10::DispatchKey> key) {
  return *new torch::Library(kind, name, key, __FILE__, __LINE__);
}

std::vector<std::string> unused_lowerings() {
  const Overloads overloads = all_overloads();
  std::vector<std::string> names;
  for (const auto& [name, lowering] : ops::lowerings()) {
    if (forms_of(overloads, name, lowering).empty()) names.push_back(name);
  }
  return names;
}

void register_kernels() {
  constexpr auto kKey = c10::DispatchKey::PrivateUse1;
  torch::Library& aten = library(torch::Library::IMPL, "aten", kKey);
  torch::Library& own = library(torch::Library::DEF, "torch_tpu", std::nullopt);
  library(torch::Library::IMPL, "_", kKey)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  torch::Library& autograd =
      library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradPrivateUse1);
  register_attention_kernels(aten, autograd, own);
  register_attention_gradient(autograd);
  register_autocast();
  register_copy_kernels(aten);
  register_counting_kernels(aten, own);
  register_ctc_kernels(aten, own);
  register_derived_kernels(aten);
  register_factory_kernels(aten, own);
  register_fsdp_kernels();
  register_histogram_kernels(aten);
  register_jagged_kernels(aten);
  register_optimizer_kernels(aten, own);
  register_packed_sequences(aten, autograd);
  register_refusals(aten);
  register_segment_kernels(aten);
  register_solver_kernels(aten, own);
  register_sparse_kernels(aten, own);
  register_storage_kernels(aten);
  register_tracing_kernels(aten);
  register_recurrent_layers(aten, autograd, own);

  const auto add = [&]<typename Functor>(const c10::OperatorHandle& op, const Functor& kernel) {
    if (op.hasKernelForDispatchKey(kKey)) return;
    (op.schema().name().starts_with("aten::") ? aten : own)
        .impl(c10::toString(op.operator_name()).c_str(),
              torch::dispatch(kKey, torch::CppFunction::makeFromBoxedFunctor(
                                        std::make_unique<Functor>(kernel))));
  };
  const Overloads overloads = all_overloads();
  for (const auto& [name, lowering] : ops::lowerings()) {
    for (const Kernel& kernel : forms_of(overloads, name, lowering)) {
      add(kernel.op(), kernel);
      if (kernel.form() == Kernel::Form::Out || kernel.op().schema().returns().size() != 1)
        continue;
      for (const c10::OperatorHandle& op : named(overloads, foreach_name(kernel))) {
        if (const auto each = ForeachKernel::match(op.schema(), kernel)) add(op, *each);
      }
    }
  }
}

}  // namespace torch_tpu::device
