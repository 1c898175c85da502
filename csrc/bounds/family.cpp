#include "bounds/family.h"

#include <algorithm>
#include <utility>

#include "base/policy.h"

namespace torch_tpu::bounds {

std::optional<Family::Place> Family::place(const Outline& outline,
                                           const Circumstances& circumstances) {
  const std::vector<const Padding*>& arguments = circumstances.arguments;
  if (exact_sizes_.contains(outline.sizes())) return std::nullopt;
  if (buckets_.empty() && exact_sizes_.size() < circumstances.exact_sizes) {
    exact_sizes_.insert(outline.sizes());
    variation_ = variation_.with(outline.numbers());
    return std::nullopt;
  }

  std::optional<Place> best;
  double least_work = 0;
  for (const std::shared_ptr<const Bucket>& bucket : buckets_) {
    const Plan& plan = *bucket->plan;
    const double work = plan.work(bucket->bounds);
    if (best && work >= least_work) continue;
    const std::optional<Dims> lengths = plan.lengths(outline.numbers());
    if (!lengths) continue;
    const auto fits = [&](Quantity each) { return (*lengths)[each] <= bucket->bounds[each]; };
    const auto agrees = [&](const auto& pin) { return bucket->bounds[pin.first] == pin.second; };
    if (std::ranges::all_of(plan.bounded(), fits) &&
        std::ranges::all_of(find_pins(plan, outline, *lengths, arguments), agrees)) {
      best = {bucket, *lengths};
      least_work = work;
    }
  }
  const auto usual_work = [&](const Plan& plan, const Dims& lengths) {
    return (total_work_ + plan.work(lengths)) / static_cast<double>(placed_ + 1);
  };

  const auto is_tight = [&](const Place& place) {
    const auto& [plan, bounds] = *place.bucket;
    return is_tight_enough(*plan, place.lengths, bounds, usual_work(*plan, place.lengths));
  };

  if (!best || (!circumstances.runs_seldom && !is_tight(*best))) {
    auto plan = std::make_shared<const Plan>(outline, variation_.with(outline.numbers()));
    Dims lengths = plan->variation().sample(variation_.samples());
    for (; std::cmp_less(placed_, exact_sizes_.size()); ++placed_) {
      total_work_ += plan->work(plan->variation().sample(placed_));
    }
    Dims bounds = choose_bounds(*plan, lengths, find_pins(*plan, outline, lengths, arguments),
                                usual_work(*plan, lengths), circumstances.runs_seldom);
    if (!best || plan->work(bounds) < least_work) {
      best = {std::make_shared<const Bucket>(Bucket{std::move(plan), std::move(bounds)}),
              std::move(lengths), true};
    }
  }
  best->is_loose = circumstances.runs_seldom && !is_tight(*best);
  total_work_ += best->bucket->plan->work(best->lengths);
  ++placed_;
  return best;
}

std::shared_ptr<const Bucket> Family::next_bucket(const Place& place) {
  const auto& [plan, bounds] = *place.bucket;
  Growth now{place.bucket.get(), place.lengths, Dims(place.lengths.size())};
  if (growth_.bucket == now.bucket) {
    for (Quantity each : plan->bounded())
      now.steps[each] = now.lengths[each] - growth_.lengths[each];
    now.streak = now.steps == growth_.steps ? growth_.streak + 1 : 1;
  }
  growth_ = now;
  if (now.streak < policy::kSteadyGrowth || std::ranges::min(now.steps) < 0) return nullptr;

  std::optional<int64_t> steps_left;
  for (Quantity each : plan->bounded()) {
    const int64_t room = bounds[each] - now.lengths[each];
    if (now.steps[each] > 0 &&
        static_cast<double>(room) <= policy::kForesight * static_cast<double>(bounds[each]))
      steps_left = std::min(steps_left.value_or(room), room / now.steps[each]);
  }
  if (!steps_left || !outgrown_.insert(now.bucket).second) return nullptr;
  for (Quantity each : plan->bounded()) now.lengths[each] += (*steps_left + 1) * now.steps[each];
  const auto serves = [&](const std::shared_ptr<const Bucket>& other) {
    return other->plan == plan && std::ranges::all_of(plan->bounded(), [&](Quantity each) {
             return now.lengths[each] <= other->bounds[each];
           });
  };
  if (std::ranges::any_of(buckets_, serves)) return nullptr;
  return std::make_shared<const Bucket>(
      Bucket{plan, choose_bounds(*plan, now.lengths, {}, plan->work(now.lengths), false)});
}

void Family::add(std::shared_ptr<const Bucket> bucket) {
  variation_ = bucket->plan->variation();
  buckets_.push_back(std::move(bucket));
}

}  // namespace torch_tpu::bounds
