// Ops that have no lowering run on the CPU: counted, and warned about once or forbidden.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

namespace torch_tpu::device {

void run_on_cpu(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack);
/// The same for a call that its op's lowering has declined.
void run_declined(const c10::OperatorHandle& op, std::vector<c10::IValue>* stack,
                  const std::string& reason);

/// Calls the CPU's kernel on zeros of the arguments' types, and lets its error through. False if
/// the CPU has no kernel to ask, or the host no room for them.
bool cpu_accepts(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

void forbid_fallback(bool forbidden);
std::map<std::string, int64_t> fallback_counts();
void reset_fallback_counts();

/// For an op that writes to memory that several of its arguments share. False, with nothing done,
/// if no written storage is seen twice.
bool run_aliased_on_cpu(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack);

}  // namespace torch_tpu::device
