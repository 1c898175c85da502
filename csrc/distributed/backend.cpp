#include "distributed/backend.h"

#include <c10/util/accumulate.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device/autograd.h"
#include "device/bridge.h"
#include "distributed/sparse_sums.h"
#include "distributed/work.h"
#include "execution/synchronization.h"

namespace torch_tpu::distributed {
namespace {

using at::Tensor;
using TensorVector = std::vector<Tensor>;
using TensorLists = std::vector<TensorVector>;

template <typename T>
T& only(std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "Expected one tensor, or one list of them, but got ",
                    items.size());
  return items[0];
}

// Autograd does not see collectives, on any device.
void assign(const Tensor& to, const Tensor& from) {
  to.variable_data().copy_(from.reshape(to.sizes()));
}

std::vector<int64_t> counts_of(const TensorVector& tensors) {
  std::vector<int64_t> counts;
  for (const Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

// A number of elements that divides the size of each one's rows.
int64_t row_of(const TensorVector& tensors) {
  int64_t row = 0;
  for (const Tensor& x : tensors)
    row = std::gcd(row, x.dim() == 0 ? 1 : c10::multiply_integers(x.sizes().slice(1)));
  return row;
}

void assign_parts(const TensorVector& parts, const Tensor& all) {
  const Tensor rows = all.reshape({std::ssize(parts), all.numel() / std::ssize(parts)});
  for (int64_t i = 0; i < std::ssize(parts); ++i)
    assign(parts[i], rows[i].slice(0, 0, parts[i].numel()));
}

void check_alike(const Tensor& a, const Tensor& b) {
  TORCH_CHECK_TYPE(a.scalar_type() == b.scalar_type(), "Expected tensors of one dtype, but got ",
                   a.scalar_type(), " and ", b.scalar_type());
  TORCH_CHECK_VALUE(a.device() == b.device(), "Expected tensors on one device, but got ",
                    a.device(), " and ", b.device());
}

// DDP warns of a device that has no timer. The host's clock says nothing of recorded work.
class NoTimer final : public c10d::Timer {
 public:
  explicit NoTimer(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};

class Backend final : public c10d::Backend {
 public:
  Backend(int rank, int size, Group group) : c10d::Backend(rank, size), group_(std::move(group)) {
    init();
  }

  const std::string getBackendName() const override { return "tpu_dist"; }
  void shutdown() override { group_.launch_deferred(false); }
  void startCoalescing() override {}
  WorkPointer endCoalescing() override { return recorded({}); }

  WorkPointer barrier(const c10d::BarrierOptions& /*options*/) override {
    group_.barrier();
    return recorded({});
  }

  WorkPointer broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    const Asynchronous call(options.asyncOp);
    // The root writes too, so that all ranks have one program in spmd_safe.
    assign(only(tensors), group_.broadcast(tensors[0].detach(), options.rootRank));
    return recorded(tensors, call.put_off);
  }

  WorkPointer allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    if (only(tensors).is_sparse()) {
      sum_sparse(group_, size_, tensors[0], options.reduceOp);
      return recorded(tensors);
    }
    const Asynchronous call(options.asyncOp);
    assign(only(tensors), group_.all_reduce(tensors[0].detach(), options.reduceOp));
    return recorded(tensors, call.put_off);
  }

  WorkPointer allreduce_coalesced(TensorVector& tensors,
                                  const c10d::AllreduceCoalescedOptions& options) override {
    const Asynchronous call(options.asyncOp);
    for (const Tensor& x : tensors) assign(x, group_.all_reduce(x.detach(), options.reduceOp));
    return recorded(tensors, call.put_off);
  }

  WorkPointer reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    const Asynchronous call(options.asyncOp);
    return differing_by_rank(only(tensors), [&] {
      const Tensor result = group_.all_reduce(tensors[0].detach(), options.reduceOp);
      if (rank_ == options.rootRank) assign(tensors[0], result);
      return recorded(tensors, call.put_off);
    });
  }

  WorkPointer _allgather_base(Tensor& output, Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    const Asynchronous call(options.asyncOp);
    check_whole(output, input);
    assign(output, group_.all_gather(input.detach()));
    return recorded({output}, call.put_off);
  }

  WorkPointer allgather_into_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                              const c10d::AllgatherOptions& options) override {
    const Asynchronous call(options.asyncOp);
    for (size_t i = 0; i < inputs.size(); ++i) _allgather_base(outputs.at(i), inputs[i], options);
    return recorded(outputs, call.put_off);
  }

  WorkPointer allgather(TensorLists& outputs, TensorVector& inputs,
                        const c10d::AllgatherOptions& options) override {
    const Asynchronous call(options.asyncOp);
    const int64_t longest = check_parts(only(outputs), only(inputs));
    assign_parts(outputs[0], group_.all_gather(joined({inputs[0].detach()}, longest)));
    return recorded(outputs[0], call.put_off);
  }

  WorkPointer allgather_coalesced(TensorLists& outputs, TensorVector& inputs,
                                  const c10d::AllgatherOptions& options) override {
    const Asynchronous call(options.asyncOp);
    for (size_t i = 0; i < inputs.size(); ++i) {
      TensorLists column(1);
      for (const TensorVector& of_rank : outputs) column[0].push_back(of_rank.at(i));
      TensorVector input{inputs[i]};
      allgather(column, input, options);
    }
    return recorded({}, call.put_off);
  }

  WorkPointer gather(TensorLists& outputs, TensorVector& inputs,
                     const c10d::GatherOptions& options) override {
    const Asynchronous call(options.asyncOp);
    return differing_by_rank(only(inputs), [&] {
      const Tensor all = group_.all_gather(inputs[0].detach());
      if (rank_ != options.rootRank) return recorded({}, call.put_off);
      check_equal_parts(only(outputs), inputs[0]);
      assign_parts(outputs[0], all);
      return recorded(outputs[0], call.put_off);
    });
  }

  WorkPointer scatter(TensorVector& outputs, TensorLists& inputs,
                      const c10d::ScatterOptions& options) override {
    const Asynchronous call(options.asyncOp);
    const Tensor& output = only(outputs);
    const at::NoGradGuard unseen;
    return differing_by_rank(output, [&] {
      if (rank_ == options.rootRank) check_equal_parts(only(inputs), output);
      const Tensor parts = rank_ == options.rootRank ? joined(inputs[0], output.numel())
                                                     : output.new_zeros({size_ * output.numel()});
      assign(output, group_.all_to_all(parts).view({size_, output.numel()})[options.rootRank]);
      return recorded(outputs, call.put_off);
    });
  }

  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    const Asynchronous call(options.asyncOp);
    check_whole(input, output);
    assign(output, group_.reduce_scatter(input.detach(), options.reduceOp));
    return recorded({output}, call.put_off);
  }

  WorkPointer reduce_scatter_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    const Asynchronous call(options.asyncOp);
    for (size_t i = 0; i < inputs.size(); ++i)
      _reduce_scatter_base(outputs.at(i), inputs[i], options);
    return recorded(outputs, call.put_off);
  }

  WorkPointer reduce_scatter(TensorVector& outputs, TensorLists& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    const Asynchronous call(options.asyncOp);
    const at::NoGradGuard unseen;
    const int64_t longest = check_parts(only(inputs), only(outputs));
    assign_parts(outputs, group_.reduce_scatter(joined(inputs[0], longest), options.reduceOp));
    return recorded(outputs, call.put_off);
  }

  WorkPointer alltoall(TensorVector& outputs, TensorVector& inputs,
                       const c10d::AllToAllOptions& options) override {
    const Asynchronous call(options.asyncOp);
    const at::NoGradGuard unseen;
    for (const TensorVector* parts : {&outputs, &inputs}) check_list(*parts, inputs.at(0));
    return differing_by_rank(inputs[0], [&] {
      const std::vector<int64_t> counts = counts_of(outputs);
      const Tensor all = group_.all_to_all(joined(inputs, 0), counts_of(inputs), counts,
                                           std::gcd(row_of(inputs), row_of(outputs)));
      const TensorVector parts = all.flatten().split_with_sizes(counts);
      for (size_t i = 0; i < parts.size(); ++i) assign(outputs[i], parts[i]);
      return recorded(outputs, call.put_off);
    });
  }

  WorkPointer alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_sizes,
                            std::vector<int64_t>& input_sizes,
                            const c10d::AllToAllOptions& options) override {
    const Asynchronous call(options.asyncOp);
    check_alike(output, input);
    c10d::checkSplitSizes(input_sizes, input, size_);
    c10d::checkSplitSizes(output_sizes, output, size_);
    if (output_sizes.empty() && input_sizes.empty() && output.numel() == input.numel()) {
      assign(output, group_.all_to_all(input.detach()));
      return recorded({output}, call.put_off);
    }
    const auto counts = [&](const Tensor& x, const std::vector<int64_t>& sizes) {
      std::vector<int64_t> rows = sizes.empty() ? std::vector(size_, x.size(0) / size_) : sizes;
      for (int64_t& each : rows) {
        TORCH_CHECK_VALUE(each >= 0, "Expected sizes that are not negative, but got ", sizes);
        each *= row_of({x});
      }
      return rows;
    };
    return differing_by_rank(input, [&] {
      assign(output, group_.all_to_all(input.detach(), counts(input, input_sizes),
                                       counts(output, output_sizes), row_of({input, output})));
      return recorded({output}, call.put_off);
    });
  }

  WorkPointer send(TensorVector& tensors, int to, int tag) override {
    return differing_by_rank(only(tensors),
                             [&] { return group_.messages().send(tensors[0].detach(), to, tag); });
  }
  WorkPointer recv(TensorVector& tensors, int from, int tag) override {
    return differing_by_rank(only(tensors),
                             [&] { return group_.messages().receive(tensors[0], from, tag); });
  }
  WorkPointer recvAnysource(TensorVector& tensors, int tag) override {
    return differing_by_rank(
        only(tensors), [&] { return group_.messages().receive(tensors[0], std::nullopt, tag); });
  }

 private:
  // What depends on the rank cannot be part of a program that all ranks share.
  WorkPointer differing_by_rank(const Tensor& x, const std::function<WorkPointer()>& exchange) {
    if (!device::on_device(x)) return exchange();
    const auto launch = [&] {
      if (device::in_spmd_region())
        device::translated([&] { execution::launch_pending(x.device().index()); });
    };
    launch();
    group_.launch_deferred();
    const Unfused unfused;
    WorkPointer work = exchange();
    launch();
    return work;
  }

  void check_whole(const Tensor& whole, const Tensor& part) const {
    check_alike(whole, part);
    TORCH_CHECK_VALUE(whole.numel() == part.numel() * size_, "Expected a tensor of ", size_,
                      " times ", part.numel(), " elements, but got one of shape ", whole.sizes());
  }

  void check_list(const TensorVector& parts, const Tensor& like) const {
    TORCH_CHECK_VALUE(std::ssize(parts) == size_, "Expected a tensor for each of ", size_,
                      " ranks, but got ", parts.size());
    for (const Tensor& part : parts) check_alike(part, like);
  }

  // Gives the number of elements of the longest.
  int64_t check_parts(const TensorVector& parts, const Tensor& own) const {
    check_list(parts, own);
    TORCH_CHECK_VALUE(parts[rank_].numel() == own.numel(),
                      "Expected this rank's tensor in the list to have the shape ", own.sizes(),
                      ", but got ", parts[rank_].sizes());
    return std::ranges::max(counts_of(parts));
  }

  void check_equal_parts(const TensorVector& parts, const Tensor& own) const {
    TORCH_CHECK_VALUE(check_parts(parts, own) == std::ranges::min(counts_of(parts)),
                      "Expected tensors of one size");
  }

  Group group_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(int rank, int size, Group group) {
  static std::once_flag once;
  std::call_once(once, [] {
    c10d::TimerRegistry()->Register(device::kDeviceType,
                                    [](c10::Device on) { return std::make_unique<NoTimer>(on); });
  });
  return c10::make_intrusive<Backend>(rank, size, std::move(group));
}

}  // namespace torch_tpu::distributed
