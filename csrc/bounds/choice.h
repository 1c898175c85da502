// How far to pad: few buckets save compiles, and tight ones save work.
#pragma once

#include "bounds/plan.h"

namespace torch_tpu::bounds {

/// The bounds at which large arguments already lie. Any other would have them copied.
using Pins = std::map<Quantity, int64_t>;

/// `arguments` has the padding of each argument that is costly to copy, and null for the others.
Pins find_pins(const Plan& plan, const Outline& outline, const Dims& lengths,
               std::span<const Padding* const> arguments);

/// A bound for each of the plan's bounded quantities. `usual_work` is that of an average launch.
/// `coarse` is for a program that runs too seldom for its waste to matter beside a compile.
Dims choose_bounds(const Plan& plan, const Dims& lengths, const Pins& pins, double usual_work,
                   bool coarse);

/// Whether a program for `bounds` wastes so little that a tighter one is not worth its compile.
bool is_tight_enough(const Plan& plan, const Dims& lengths, const Dims& bounds, double usual_work);

}  // namespace torch_tpu::bounds
