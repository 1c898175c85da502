// Compiles that nobody waits for. They run one at a time, which leaves the other cores to the
// steps.
#pragma once

#include <functional>
#include <future>
#include <memory>

#include "runtime/compiler.h"

namespace torch_tpu::runtime {

using BackgroundCompile = std::shared_future<std::shared_ptr<const LoadedProgram>>;

/// If the result is dropped before its turn, `compile` is never called. It may take the global
/// lock.
std::shared_ptr<const BackgroundCompile> compile_in_background(
    std::function<std::shared_ptr<const LoadedProgram>()> compile);

/// Waits for those that have been asked for so far. It may be interrupted.
void await_background_compiles();

}  // namespace torch_tpu::runtime
