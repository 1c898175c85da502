#include "bounds/family.h"

#include <algorithm>
#include <utility>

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

void Family::add(std::shared_ptr<const Bucket> bucket) {
  variation_ = bucket->plan->variation();
  buckets_.push_back(std::move(bucket));
}

}  // namespace torch_tpu::bounds
