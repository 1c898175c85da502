// Connectionist temporal classification (Graves et al., 2006), as loops over time.
#include "ops/common.h"

namespace torch_tpu::ops {
namespace {

// A path through a sample's labels has a state for each label and for the blanks around them.
// Tensors are [sample, state], after an axis of time if they have one.
class Lattice {
 public:
  Lattice(Op& op, Value log_probs, Value labels, Value frames, Value lengths, int64_t blank)
      : frames_(as_coordinates(frames)), last_(2 * as_coordinates(lengths)) {
    accept_only(real_float(log_probs).dtype() == widened(log_probs.dtype()), "not implemented for ",
                log_probs.dtype());
    const Value listed = select(iota_like(labels, 1) < as_coordinates(lengths), labels, blank);
    const Value spaced =
        pad(checked_index(op, listed, log_probs.size(2)), blank, {0, 1}, {0, 1}, {0, 1});
    const Value classes = labels.size(1) == 0 ? slice_in_dim(spaced, 1, 0, 1) : spaced;
    state_ = iota_like(classes, 1);
    skips_ = ne(classes, shifted(classes, 2, blank));
    places_ = as_coordinates(broadcast_to(classes, concat({log_probs.size(0)}, classes.dims())));
    scores_ = gather(log_probs, places_, elements_along(2, 3));
  }

  // The loss, and the log-probability of reaching each state at each time.
  Values forward() const {
    const Values last = over_time(only(0), false, [&](Value before, Value scores) {
      const Value skipped = select(skips_, shifted(before, 2, -kInfinity), -kInfinity);
      const Value here = sum(before, shifted(before, 1, -kInfinity), skipped) + scores;
      return Values{here, here};
    });
    const Value ends = select(eq(state_, last_) | eq(state_, last_ - 1), last[0], -kInfinity);
    return {-reduce(ends, -kInfinity, {1}, log_add_exp), last[1]};
  }

  // For each time, sample and class, the share of the likelihood that goes through it.
  Value occupancy(Value log_probs, Value loss, Value reached) const {
    const Value remaining = over_time(only(last_), true, [&](Value after, Value scores) {
      const Value skipped = shifted(select(skips_, after, -kInfinity), -2, -kInfinity);
      const Value onward = sum(after, shifted(after, -1, -kInfinity), skipped);
      return Values{onward + scores, onward};
    })[1];
    const Value shares = exp(reached + remaining + as_coordinates(loss));
    // Each time's shares sum to 1. Making them do so takes out the logarithms' common rounding.
    return scatter(full_like(log_probs, 0), places_,
                   shares / as_coordinates(reduce_sum(shares, {2})), elements_along(2, 3), plus);
  }

 private:
  static Value shifted(Value x, int64_t by, const Term& fill) {
    return by > 0 ? pad_in_dim(pad_in_dim(x, fill, 1, by, 0), fill, 1, 0, -by)
                  : pad_in_dim(pad_in_dim(x, fill, 1, 0, -by), fill, 1, by, 0);
  }
  static Value sum(Value a, Value b, Value c) { return log_add_exp(log_add_exp(a, b), c); }
  Value only(const Term& state) const {
    return select(eq(state_, state), scalar_like(scores_, 0), -kInfinity);
  }

  // `step` gives the next state and what is kept of this time. A sample rests outside its frames.
  Values over_time(Value start, bool reversed,
                   const std::function<Values(Value, Value)>& step) const {
    const int64_t times = scores_.size(0);
    return for_loop(times, {start, scores_}, [&](Value i, const Values& s) {
      const Value t = reversed ? (times - 1) - i : i;
      const Values next = step(s[0], reshape(dynamic_slice_in_dim(s[1], 0, t, 1), start.dims()));
      const Value kept = select((t < frames_) & (state_ <= last_), next[1], -kInfinity);
      return Values{
          select(t < frames_, next[0], s[0]),
          dynamic_update_slice_in_dim(s[1], reshape(kept, concat({1}, kept.dims())), 0, t)};
    });
  }

  Value frames_, last_, state_, skips_, places_, scores_;
};

LOWER("torch_tpu::ctc",
      [](Op& op, Value log_probs, Value labels, Value frames, Value lengths, int64_t blank) {
        const Values results = Lattice(op, log_probs, labels, frames, lengths, blank).forward();
        return Values{results[0], move_axis(results[1], 0, 1)};
      });

// As on the CPU, it is the gradient for the logits, which a log-softmax passes on unchanged.
LOWER("torch_tpu::ctc_backward",
      [](Op& op, Value log_probs, Value labels, Value frames, Value lengths, int64_t blank,
         Value grad, Value loss, Value reached, bool zero_infinity) {
        const Value shares = Lattice(op, log_probs, labels, frames, lengths, blank)
                                 .occupancy(log_probs, loss, move_axis(reached, 0, 1));
        const Value slopes = select(along(eq(loss, kInfinity), shares, 1), zero_infinity ? 0 : kNan,
                                    (exp(log_probs) - shares) * along(grad, shares, 1));
        return select(iota_like(shares, 0) < along(frames, shares, 1), slopes, 0);
      });

}  // namespace
}  // namespace torch_tpu::ops
