// One recurrent layer in one direction, with its gradients.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace torch_tpu::device {

using Tensors = std::vector<at::Tensor>;

/// Tensors over time are [time, batch, feature]. The last three may be undefined.
struct Recurrence {
  std::string cell;  // lstm, gru, rnn_tanh or rnn_relu
  bool reversed = false;
  at::Tensor inputs;  // of the gates, from the layer below
  at::Tensor weight, hidden;
  at::Tensor memory;  // an LSTM's cell state
  at::Tensor extra;   // an LSTM's projection, or a GRU's hidden bias
  at::Tensor active;  // [time, batch, 1]: elsewhere a sample's state stays as it is

  /// The last hidden state, an LSTM's last cell state, and every hidden state.
  Tensors run() const;
};

/// One step from ordinary ops, given the gates' inputs. An LSTM gives its hidden and cell state.
at::Tensor gru_cell(const at::Tensor& from_input, const at::Tensor& from_hidden,
                    const at::Tensor& hidden);
Tensors lstm_cell(const at::Tensor& inputs, const at::Tensor& memory);

void define_recurrences(torch::Library& own);
void register_recurrent_cells(torch::Library& autograd);

}  // namespace torch_tpu::device
