// A program starts on code that is quick to compile. If it runs again, its final code is compiled
// in the background, and takes over when it is ready.
#pragma once

#include "execution/program.h"
#include "runtime/runtime.h"

namespace torch_tpu::execution {

/// `query` says whether the user wants results that do not depend on timing.
void set_determinism_query(bool (*query)());

/// Whether programs may start on quick code just now.
bool has_tiers(bool has_collectives);

/// Gives the code its first executable. Without the global lock.
void load_first_tier(Code& code, bool may_be_quick, const Device& device);

/// Starts the final compile of code that has not been published yet, or else needs the global lock.
void start_final_tier(Code& code);

/// Comes before each launch. False says that it has given the lock up to wait.
bool advance_tier(Lock& lock, const Program& program, const Device& device);

/// If it is ready.
void switch_to_final_tier(Code& code);

}  // namespace torch_tpu::execution
