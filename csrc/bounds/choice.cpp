#include "bounds/choice.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::bounds {
namespace {

// 2, 4, ..., 64, 96, 128, 192, 256, 384, ...
int64_t bucket(int64_t length) {
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length)));
  return power > 64 && length <= power / 4 * 3 ? power / 4 * 3 : power;
}

// How fast `follower` rises with `leader`, if the samples lie on one rising line.
std::optional<double> slope(const Dims& follower, const Dims& leader) {
  const size_t other =
      std::ranges::find_if(leader, [&](int64_t n) { return n != leader[0]; }) - leader.begin();
  const auto change = [](const Dims& history, size_t i) {
    return static_cast<double>(history[i] - history[0]);
  };
  for (size_t i = 0; i < leader.size(); ++i) {
    if (change(follower, i) * change(leader, other) !=
        change(follower, other) * change(leader, i)) {
      return std::nullopt;
    }
  }
  const double rate = change(follower, other) / change(leader, other);
  return rate > 0 ? std::optional(rate) : std::nullopt;
}

// Sizes such as n - 1, n + 1 and 2n change bucket when n does, and not each at a place of its own.
class Followers {
 public:
  Followers(const Plan& plan, const Dims& lengths, const Pins& pins)
      : plan_(plan), lengths_(lengths), pins_(pins) {
    const auto importance = [&](Quantity quantity) {
      Dims without = lengths;
      without[quantity] = 0;
      return std::tuple(pins.contains(quantity), plan.grows(quantity) ? lengths[quantity] : 0,
                        -plan.work(without), -quantity);
    };
    Dims order(plan.bounded().begin(), plan.bounded().end());
    std::ranges::sort(order, std::greater{}, importance);
    for (Quantity quantity : order) {
      if (!follow(quantity)) leaders.push_back(quantity);
    }
  }

  /// `bounds` has the leaders' bounds, and gets the others.
  Dims completed(Dims bounds) const {
    constexpr int64_t kTile = 8;
    for (const auto& [quantity, leader, rate] : followers_) {
      const auto room = static_cast<double>(bounds[leader] - lengths_[leader]);
      int64_t bound = lengths_[quantity] + static_cast<int64_t>(std::ceil(room * rate));
      if (bound > 2 * kTile) bound = (bound + kTile - 1) / kTile * kTile;
      bounds[quantity] = pins_.contains(quantity) ? pins_.at(quantity) : bound;
    }
    // A cache is appended to in place, and comes back to the same program.
    for (size_t pass = 0; pass < plan_.growth().size(); ++pass) {
      for (const auto& [from, to] : plan_.growth()) {
        bounds[from] = bounds[to] = std::max(bounds[from], bounds[to]);
      }
    }
    return bounds;
  }

  Dims leaders;

 private:
  bool follow(Quantity quantity) {
    const Variation& variation = plan_.variation();
    return std::ranges::any_of(leaders, [&](Quantity leader) {
      const auto rate = slope(variation.history(quantity), variation.history(leader));
      if (rate) followers_.emplace_back(quantity, leader, *rate);
      return rate.has_value();
    });
  }

  const Plan& plan_;
  const Dims& lengths_;
  const Pins& pins_;
  std::vector<std::tuple<Quantity, Quantity, double>> followers_;
};

}  // namespace

Pins find_pins(const Plan& plan, const Outline& outline, const Dims& lengths,
               std::span<const Padding* const> arguments) {
  Pins pins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Value argument = outline.function().arguments[i];
    if (arguments[i] == nullptr ||
        arguments[i]->lengths != plan.padding(outline, argument, lengths, lengths).lengths) {
      continue;
    }
    auto bound = arguments[i]->bounds.begin();
    for (int64_t axis = 0; axis < argument.rank(); ++axis) {
      for (const Factor& factor : plan.layout(outline, argument, axis)) {
        if (!factor.fixed() && !plan.grows(factor.quantity) &&
            *bound <= 2 * bucket(factor.in(lengths))) {
          pins.emplace(factor.quantity, *bound);
        }
        ++bound;
      }
    }
  }
  return pins;
}

Dims choose_bounds(const Plan& plan, const Dims& lengths, const Pins& pins, double usual_work,
                   bool coarse) {
  const Followers followers(plan, lengths, pins);
  Dims bounds(lengths.size());
  for (Quantity leader : followers.leaders) {
    bounds[leader] = pins.contains(leader) ? pins.at(leader) : bucket(lengths[leader]);
  }
  const auto swells = [&] { return plan.swells(lengths, followers.completed(bounds)); };
  const bool may_widen = !swells();
  for (Quantity leader : std::views::reverse(followers.leaders)) {
    const auto step = static_cast<int64_t>((std::bit_ceil<uint64_t>(lengths[leader]) + 7) / 8);
    if (!pins.contains(leader) && swells())
      bounds[leader] = (lengths[leader] + step - 1) / step * step;
  }
  const double tight = plan.work(followers.completed(bounds));
  const auto affordable = [&](const Dims& wider, Quantity leader) {
    const double work = plan.work(followers.completed(wider));
    const int64_t length = lengths[leader];
    if (coarse && wider[leader] <= std::max<int64_t>(64, std::bit_ceil<uint64_t>(length)) &&
        work <= 4 * tight) {
      return true;
    }
    return wider[leader] <= std::max<int64_t>(256, 4 * length) &&
           work <= tight + (policy::kWidening * usual_work) + policy::kFreeWork;
  };
  for (bool widened = may_widen; std::exchange(widened, false);) {
    for (Quantity leader : followers.leaders) {
      Dims wider = bounds;
      wider[leader] = bucket(bounds[leader] + 1);
      if (!pins.contains(leader) && affordable(wider, leader)) {
        bounds = std::move(wider);
        widened = true;
      }
    }
  }
  return followers.completed(bounds);
}

bool is_tight_enough(const Plan& plan, const Dims& lengths, const Dims& bounds, double usual_work) {
  const double needed = plan.work(lengths);
  return plan.work(bounds) <=
         needed + (policy::kMostWaste * std::max(needed, usual_work)) + policy::kFreeWork;
}

}  // namespace torch_tpu::bounds
