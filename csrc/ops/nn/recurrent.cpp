// Recurrent layers: the cells that PyTorch calls on any accelerator, and whole layers as loops.
#include "ops/common.h"
#include "ops/linalg/matmul.h"

namespace torch_tpu::ops {
namespace {

Values split(Value x, int64_t count) {
  require(x.rank() == 2 && x.size(1) % count == 0, "expected ", count, " gates in ", x.dims());
  const int64_t width = x.size(1) / count;
  Values parts;
  for (int64_t i = 0; i < count; ++i) {
    parts.push_back(widen(slice_in_dim(x, 1, i * width, (i + 1) * width)));
  }
  return parts;
}

Value biased(Value gates, const Maybe& bias) {
  accept_floats(gates.dtype());
  return bias ? widen(gates) + widen(*bias) : widen(gates);
}

Values as(DType dtype, Values values) {
  for (Value& value : values) {
    if (value) value = convert(value, dtype);
  }
  return values;
}

Value bias_gradient(Value gates, bool has_bias) {
  return has_bias ? reduce_sum(gates, {0}) : Value{};
}

// Gives the hidden state, the cell state and the gates' activations.
Values lstm_step(Value inputs, Value cell) {
  const Values gates = split(inputs, 4);
  require(cell.dims() == gates[0].dims(), "the cell state does not match the gates");
  const Values active{logistic(gates[0]), logistic(gates[1]), tanh(gates[2]), logistic(gates[3])};
  const Value next = active[1] * widen(cell) + active[0] * active[2];
  return as(cell.dtype(), {active[3] * tanh(next), next, concatenate(active, 1)});
}

LOWER("_thnn_fused_lstm_cell",
      [](Value from_input, Value from_hidden, Value cell, Maybe input_bias, Maybe hidden_bias) {
        return lstm_step(biased(from_input, input_bias) + biased(from_hidden, hidden_bias), cell);
      });

// Gives the gradients for the gates' inputs and for the earlier cell state.
Values lstm_step_backward(Value grad_hidden, Value grad_cell, Value cell, Value next,
                          Value activations) {
  const Values active = split(activations, 4);
  const Value in = active[0];
  const Value forget = active[1];
  const Value candidate = active[2];
  const Value out = active[3];
  const Value hidden = widen(grad_hidden);
  const Value squashed = tanh(widen(next));
  const Value total = hidden * out * (1 - squashed * squashed) + widen(grad_cell);
  return {
      concatenate({total * candidate * in * (1 - in), total * widen(cell) * forget * (1 - forget),
                   total * in * (1 - candidate * candidate), hidden * squashed * out * (1 - out)},
                  1),
      total * forget};
}

LOWER("_thnn_fused_lstm_cell_backward_impl", [](Maybe grad_hidden, Maybe grad_cell, Value cell,
                                                Value next, Value activations, bool has_bias) {
  const Value none = full_like(cell, 0);
  const Values grads = lstm_step_backward(grad_hidden.value_or(none), grad_cell.value_or(none),
                                          cell, next, activations);
  return as(cell.dtype(), {grads[0], grads[1], bias_gradient(grads[0], has_bias)});
});

Values gru_cell(Value from_input, Value from_hidden, Value hidden, Maybe input_bias,
                Maybe hidden_bias) {
  const Values x = split(biased(from_input, input_bias), 3);
  const Values h = split(biased(from_hidden, hidden_bias), 3);
  require(hidden.dims() == x[0].dims(), "the hidden state does not match the gates");
  const Value reset = logistic(x[0] + h[0]);
  const Value update = logistic(x[1] + h[1]);
  const Value candidate = tanh(x[2] + reset * h[2]);
  return as(hidden.dtype(), {candidate + update * (widen(hidden) - candidate),
                             concatenate({reset, update, candidate, widen(hidden), h[2]}, 1)});
}
LOWER("_thnn_fused_gru_cell", gru_cell);

Values gru_cell_backward(Value grad_hidden, Value workspace, bool has_bias) {
  const Values saved = split(workspace, 5);
  const Value reset = saved[0];
  const Value update = saved[1];
  const Value candidate = saved[2];
  const Value grad = widen(grad_hidden);
  const Value for_update = grad * (saved[3] - candidate) * update * (1 - update);
  const Value for_candidate = grad * (1 - update) * (1 - candidate * candidate);
  const Value for_reset = for_candidate * saved[4] * reset * (1 - reset);
  const Value for_input = concatenate({for_reset, for_update, for_candidate}, 1);
  const Value for_hidden = concatenate({for_reset, for_update, for_candidate * reset}, 1);
  return as(workspace.dtype(),
            {for_input, for_hidden, grad * update, bias_gradient(for_input, has_bias),
             bias_gradient(for_hidden, has_bias)});
}
LOWER("_thnn_fused_gru_cell_backward", gru_cell_backward);

// Tensors over time are [time, batch, feature].
Value at_time(Value series, Value time) {
  return reshape(dynamic_slice_in_dim(series, 0, time, 1), {series.size(1), series.size(2)});
}

Value with_time(Value series, Value time, Value item) {
  return dynamic_update_slice_in_dim(series, reshape(item, concat({1}, item.dims())), 0, time);
}

// Runs `step(time, state)` for each time, and gives the last state.
Values over_time(int64_t length, bool reversed, Values state,
                 const std::function<Values(Value, const Values&)>& step) {
  return for_loop(length, std::move(state), [&](Value i, const Values& s) {
    return step(reversed ? (length - 1) - i : i, s);
  });
}

// The series that `steps` were computed from: `first`, and all but the last of them.
Value preceding(Value steps, Value first, bool reversed) {
  const int64_t length = steps.size(0);
  first = reshape(first, concat({1}, first.dims()));
  return reversed ? concatenate({slice_in_dim(steps, 0, 1, length), first}, 0)
                  : concatenate({first, slice_in_dim(steps, 0, 0, length - 1)}, 0);
}

Value multiply(Value a, Value b, const Dims& a_axes, const Dims& b_axes, Precision precision) {
  return tensordot(a, b, {a_axes, b_axes}, precision_for(a.dtype(), precision), widened(a.dtype()));
}

// A series that a loop reads at each time, and a buffer of its type that the loop fills.
class Rewritten {
 public:
  // A TPU overwrites the series itself, and clears no buffer. The CPU compiler would copy the whole
  // of it on every trip.
  Rewritten(const Op& op, Value series) : series_(series), in_place_(op.target().has_matrix_unit) {}

  Value buffer() const { return in_place_ ? series_ : full_like(series_, 0); }
  Value read(Value buffer, Value time) const { return at_time(in_place_ ? buffer : series_, time); }

 private:
  Value series_;
  bool in_place_;
};

// What a layer's two loops share. device/kernels/recurrence.h describes the operands.
struct Layer {
  Op& op;
  Precision precision;
  bool reversed;
  Value weight;
  Maybe extra, active;

  Value apply(Value x, Value matrix) const { return multiply(x, matrix, {1}, {0}, precision); }
  // A weight's gradient is one product over all times, and not a sum carried through the loop.
  Value outer(Value grads, Value inputs) const {
    return multiply(grads, inputs, {0, 1}, {0, 1}, precision);
  }
  Value when_active(Value time, Value next, const Term& otherwise) const {
    return active ? select(at_time(*active, time), next, otherwise) : next;
  }
};

Value series_like(Value inputs, Value item) {
  return full(item.builder(), {item.dtype(), concat({inputs.size(0)}, item.dims())}, 0);
}

Values lstm(const Layer& layer, Value inputs, Value hidden, Value cell) {
  const Value states = series_like(inputs, hidden);
  const Value cells = layer.extra ? series_like(inputs, cell) : states;
  const Rewritten gate_series(layer.op, inputs);
  // Transposed once, outside the loop.
  const Value columns = transpose(layer.weight, {1, 0});
  const Value projection = layer.extra ? transpose(*layer.extra, {1, 0}) : Value{};
  return over_time(
      inputs.size(0), layer.reversed, {hidden, cell, states, cells, gate_series.buffer()},
      [&](Value t, const Values& s) {
        const Value gates = widen(gate_series.read(s[4], t)) + layer.apply(s[0], columns);
        const Values next = lstm_step(gates, s[1]);
        const Value out = layer.when_active(
            t, projection ? convert(layer.apply(next[0], projection), cell.dtype()) : next[0],
            s[0]);
        return Values{out, layer.when_active(t, next[1], s[1]), with_time(s[2], t, out),
                      with_time(s[3], t, s[1]), with_time(s[4], t, next[2])};
      });
}

// Gives the gradients for the inputs, the hidden and cell state, and the projection.
Values lstm_backward(const Layer& layer, Value grad_hidden, Value grad_cell, Value grad_states,
                     Value last_cell, Value cells, Value activations) {
  const DType dtype = layer.weight.dtype();
  const Rewritten gate_series(layer.op, activations);
  Values start{widen(grad_hidden), widen(grad_cell), last_cell, gate_series.buffer()};
  if (layer.extra) start.push_back(grad_states);
  const Values last =
      over_time(cells.size(0), !layer.reversed, start, [&](Value t, const Values& s) {
        const Value cell = at_time(cells, t);
        const Value total = s[0] + widen(at_time(grad_states, t));
        const Value projected = convert(layer.when_active(t, total, 0), dtype);
        const Values grads =
            lstm_step_backward(layer.extra ? layer.apply(projected, *layer.extra) : total, s[1],
                               cell, s[2], gate_series.read(s[3], t));
        const Value gates = convert(layer.when_active(t, grads[0], 0), dtype);
        Values next{layer.when_active(t, layer.apply(gates, layer.weight), total),
                    layer.when_active(t, grads[1], s[1]), cell, with_time(s[3], t, gates)};
        if (layer.extra) next.push_back(with_time(s[4], t, projected));
        return next;
      });
  if (!layer.extra) return {last[3], last[0], last[1], {}};
  const Value out_gates = slice_in_dim(activations, 2, 3 * cells.size(2), 4 * cells.size(2));
  const Value squashed = tanh(widen(preceding(cells, last_cell, !layer.reversed)));
  return {last[3], last[0], last[1],
          layer.outer(last[4], convert(widen(out_gates) * squashed, dtype))};
}

Values gru(const Layer& layer, Value inputs, Value hidden) {
  const Value columns = transpose(layer.weight, {1, 0});
  const Value blank =
      full(hidden.builder(), {hidden.dtype(), {hidden.size(0), 5 * hidden.size(1)}}, 0);
  const Values last =
      over_time(inputs.size(0), layer.reversed,
                {hidden, series_like(inputs, hidden), series_like(inputs, blank)},
                [&](Value t, const Values& s) {
                  const Values next = gru_cell(at_time(inputs, t), layer.apply(s[0], columns), s[0],
                                               {}, layer.extra);
                  const Value out = layer.when_active(t, next[0], s[0]);
                  return Values{out, with_time(s[1], t, out), with_time(s[2], t, next[1])};
                });
  return {last[0], {}, last[1], {}, last[2]};
}

// Gives the gradients for the hidden state, and for the gates from below and from the side.
Values gru_backward(const Layer& layer, Value grad_hidden, Value grad_states, Value activations) {
  const Value gates = full(
      grad_hidden.builder(),
      {activations.dtype(), {activations.size(0), activations.size(1), layer.weight.size(0)}}, 0);
  return over_time(
      gates.size(0), !layer.reversed, {widen(grad_hidden), gates, gates},
      [&](Value t, const Values& s) {
        const Value total = s[0] + widen(at_time(grad_states, t));
        const Values grads = gru_cell_backward(total, at_time(activations, t), false);
        return Values{
            layer.when_active(t, widen(grads[2]) + layer.apply(grads[1], layer.weight), total),
            with_time(s[1], t, layer.when_active(t, grads[0], 0)),
            with_time(s[2], t, layer.when_active(t, grads[1], 0))};
      });
}

Values plain(const Layer& layer, Value inputs, Value hidden, bool rectified) {
  const Value columns = transpose(layer.weight, {1, 0});
  const Values last =
      over_time(inputs.size(0), layer.reversed, {hidden, series_like(inputs, hidden)},
                [&](Value t, const Values& s) {
                  const Value sum = widen(at_time(inputs, t)) + layer.apply(s[0], columns);
                  const Value out = layer.when_active(
                      t, convert(rectified ? maximum(sum, 0) : tanh(sum), hidden.dtype()), s[0]);
                  return Values{out, with_time(s[1], t, out)};
                });
  return {last[0], {}, last[1], {}, {}};
}

// Gives the gradients for the hidden state and for the inputs.
Values plain_backward(const Layer& layer, Value grad_hidden, Value grad_states, Value states,
                      bool rectified) {
  return over_time(states.size(0), !layer.reversed, {widen(grad_hidden), full_like(states, 0)},
                   [&](Value t, const Values& s) {
                     const Value total = s[0] + widen(at_time(grad_states, t));
                     const Value y = widen(at_time(states, t));
                     const Value slope = rectified ? select(y <= 0, 0, total) : total * (1 - y * y);
                     const Value grad = convert(layer.when_active(t, slope, 0), states.dtype());
                     return Values{layer.when_active(t, layer.apply(grad, layer.weight), total),
                                   with_time(s[1], t, grad)};
                   });
}

// Gives the last hidden and cell state, and then over time the hidden states, the earlier cell
// states and the gates' activations, as far as the cell has them.
Values recurrence(Op& op, Precision precision, std::string_view cell, bool reversed, Value inputs,
                  Value weight, Value hidden, Maybe memory, Maybe extra, Maybe active) {
  accept_floats(inputs.dtype());
  const Layer layer{op, precision, reversed, weight, extra, active};
  if (memory) return lstm(layer, inputs, hidden, *memory);
  return cell == "gru" ? gru(layer, inputs, hidden)
                       : plain(layer, inputs, hidden, cell == "rnn_relu");
}
LOWER("torch_tpu::recurrence", recurrence);

// For the inputs, the weight, the hidden state, the cell state and the extra operand.
Values recurrence_backward(Op& op, Precision precision, std::string_view cell, bool reversed,
                           Value grad_hidden, Maybe grad_memory, Value grad_states, Value weight,
                           Value first_hidden, Maybe extra, Maybe active, Maybe last_memory,
                           Value states, Maybe memories, Maybe activations) {
  const Layer layer{op, precision, reversed, weight, extra, active};
  const auto for_weight = [&](Value gates) {
    return layer.outer(gates, preceding(states, first_hidden, reversed));
  };
  if (grad_memory && last_memory && memories && activations) {
    const Values grads = lstm_backward(layer, grad_hidden, *grad_memory, grad_states, *last_memory,
                                       *memories, *activations);
    return as(weight.dtype(), {grads[0], for_weight(grads[0]), grads[1], grads[2], grads[3]});
  }
  if (activations) {
    const Values grads = gru_backward(layer, grad_hidden, grad_states, *activations);
    return as(weight.dtype(), {grads[1],
                               for_weight(grads[2]),
                               grads[0],
                               {},
                               extra ? reduce_sum(widen(grads[2]), {0, 1}) : Value{}});
  }
  const Values grads = plain_backward(layer, grad_hidden, grad_states, states, cell == "rnn_relu");
  return as(weight.dtype(), {grads[1], for_weight(grads[1]), grads[0], {}, {}});
}
LOWER("torch_tpu::recurrence_backward", recurrence_backward);

}  // namespace
}  // namespace torch_tpu::ops
