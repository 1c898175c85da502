#include "bounds/variation.h"

#include <map>

namespace torch_tpu::bounds {

Variation Variation::with(const Dims& numbers) const {
  Variation next;
  std::map<std::pair<Quantity, int64_t>, uint32_t> known;
  next.quantities_.reserve(numbers.size());
  for (size_t place = 0; place < numbers.size(); ++place) {
    const Quantity before = samples() == 0 ? -1 : at(place);
    const int64_t number = numbers[place];
    const auto [entry, is_new] = known.try_emplace({before, number}, next.quantities());
    next.quantities_.push_back(entry->second);
    if (!is_new) continue;
    next.histories_.push_back(hlo::concat(before < 0 ? Dims{} : history(before), {number}));
    next.varies_.push_back(before >= 0 && (varies(before) || history(before)[0] != number));
  }
  return next;
}

Dims Variation::sample(size_t index) const {
  Dims values;
  for (const Dims& history : histories_) values.push_back(history[index]);
  return values;
}

std::optional<Dims> Variation::read(const Dims& numbers) const {
  Dims values = sample(0);
  std::vector<bool> open = varies_;
  for (size_t place = 0; place < numbers.size(); ++place) {
    const Quantity quantity = at(place);
    if (values[quantity] != numbers[place] && !open[quantity]) return std::nullopt;
    values[quantity] = numbers[place];
    open[quantity] = false;
  }
  return values;
}

}  // namespace torch_tpu::bounds
