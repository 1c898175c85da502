#include "distributed/group.h"

#include <bit>
#include <numeric>

#include "device/bridge.h"
#include "device/context.h"
#include "execution/buckets.h"
#include "execution/synchronization.h"

namespace torch_tpu::distributed {
namespace {

using ops::Collective;

Collective::Reduction reduction_of(const c10d::ReduceOp& op, at::ScalarType dtype) {
  using enum Collective::Reduction;
  using c10d::ReduceOp;
  if (op == ReduceOp::SUM || op == ReduceOp::AVG || op == ReduceOp::PREMUL_SUM) return Sum;
  TORCH_CHECK_VALUE(!at::isComplexType(dtype), "Complex tensors can only be summed or averaged");
  if (op == ReduceOp::PRODUCT) return Product;
  if (op == ReduceOp::MIN) return Min;
  if (op == ReduceOp::MAX) return Max;
  TORCH_CHECK_VALUE(at::isIntegralType(dtype, true), "A bitwise reduction cannot take ", dtype);
  if (op == ReduceOp::BAND) return And;
  return op == ReduceOp::BOR ? Or : Xor;
}

// A type that both transports reduce, and that gives the same results.
at::ScalarType reduced_as(at::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype != at::kUInt64, "UInt64 tensors cannot be reduced");
  if (dtype == at::kUInt32) return at::kLong;
  if (at::isIntegralType(dtype, true) && at::elementSize(dtype) < 4) return at::kInt;
  return at::isFloat8Type(dtype) ? at::kFloat : dtype;
}

at::Tensor premultiplied(const at::Tensor& x, const c10d::ReduceOp& op) {
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return factor.tensor_factor.defined() ? x * factor.tensor_factor.reshape({})
                                        : x * factor.double_factor;
}

}  // namespace

at::Tensor joined(const std::vector<at::Tensor>& parts, int64_t length) {
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& part : parts) {
    pieces.push_back(part.flatten());
    if (part.numel() < length) pieces.push_back(part.new_zeros({length - part.numel()}));
  }
  return at::cat(pieces);
}

Group::Group(int size, std::shared_ptr<Channel> channel, std::unique_ptr<Transport> transport)
    : size_(size),
      channel_(std::move(channel)),
      transport_(std::move(transport)),
      for_host_tensors_(channel_ ? through_the_host(channel_) : nullptr),
      messages_(channel_ ? std::make_unique<Messages>(channel_, transport_->links()) : nullptr) {}

void Group::launch_deferred(bool of_any_group) const {
  device::translated([&] { transport_->launch_deferred(of_any_group); });
}

Messages& Group::messages() const {
  TORCH_CHECK_NOT_IMPLEMENTED(
      channel_, "A rank that stands in for a job has nobody to send to or receive from");
  return *messages_;
}

void Group::barrier() const {
  device::translated([] { execution::synchronize(device::current_device()); });
  if (channel_) channel_->meet("a barrier");
}

at::Tensor Group::run(const Collective& collective, const at::Tensor& x) const {
  if (size_ == 1) return x.clone();
  if (x.is_complex())
    return at::view_as_complex(run(collective, at::view_as_real(x.resolve_conj())).contiguous());
  // The hosts then meet in the order of the calls.
  if (x.numel() == 0 || !device::on_device(x)) launch_deferred(false);
  if (x.numel() == 0) {
    if (channel_)
      channel_->meet(collective.describe({device::to_dtype(x.scalar_type()), x.sizes().vec()}));
    return x.new_empty({0});
  }
  Transport& transport = device::on_device(x) || !channel_ ? *transport_ : *for_host_tensors_;
  return device::translated([&] { return transport.run(collective, x); });
}

at::Tensor Group::reduce(Collective::Kind kind, const at::Tensor& x,
                         const c10d::ReduceOp& op) const {
  const at::ScalarType dtype = x.scalar_type();
  const Collective collective{kind, reduction_of(op, dtype)};
  at::Tensor y = x.to(reduced_as(dtype));
  y = run(collective, op == c10d::ReduceOp::PREMUL_SUM ? premultiplied(y, op) : y);
  if (op == c10d::ReduceOp::AVG)
    y = at::isIntegralType(dtype, true) ? y.div(size_, "trunc") : y / size_;
  return y.to(dtype);
}

at::Tensor Group::all_reduce(const at::Tensor& x, const c10d::ReduceOp& op) const {
  return reduce(Collective::Kind::AllReduce, x, op);
}

at::Tensor Group::reduce_scatter(const at::Tensor& x, const c10d::ReduceOp& op) const {
  return reduce(Collective::Kind::ReduceScatter,
                x.dim() > 0 && x.size(0) % size_ == 0 ? x : x.flatten(), op);
}

at::Tensor Group::all_gather(const at::Tensor& x) const {
  return run({Collective::Kind::AllGather}, at::atleast_1d(x));
}

at::Tensor Group::all_to_all(const at::Tensor& x) const {
  return run({Collective::Kind::AllToAll}, x);
}

at::Tensor Group::broadcast(const at::Tensor& x, int64_t root) const {
  TORCH_CHECK_VALUE(root >= 0 && root < size_, "invalid root rank: ", root);
  return run({.kind = Collective::Kind::Broadcast, .root = root}, x);
}

// Each part gets as many rows as a power of two, and the counts reach the device as indices. So the
// sizes of the parts, which a router changes at every step, make no new collective.
at::Tensor Group::all_to_all(const at::Tensor& x, const std::vector<int64_t>& sent,
                             const std::vector<int64_t>& expected, int64_t row) const {
  const Parts parts = compare_parts(sent, expected, row);
  if (parts.longest == 0) return x.new_empty({0});
  const int64_t capacity = capacity_for(parts);
  if (parts.row < policy::kNarrowestIndexedRow && capacity > policy::kMostNarrowRows)
    return exchange_slices(x, sent, expected, parts.longest);
  std::vector<int64_t> packing, unpacking;
  for (int64_t rank = 0, start = 0; rank < size_; start += sent[rank++] / parts.row) {
    for (int64_t i = 0; i < capacity; ++i)
      packing.push_back(i < sent[rank] / parts.row ? start + i : 0);
    for (int64_t i = 0; i < expected[rank] / parts.row; ++i)
      unpacking.push_back((rank * capacity) + i);
  }
  const auto take = [&](const at::Tensor& rows, const std::vector<int64_t>& indices) {
    return rows.index_select(0, at::tensor(indices).to(x.device(), at::kInt));
  };
  const at::Tensor packed = x.numel() == 0 ? x.new_zeros({size_ * capacity, parts.row})
                                           : take(x.reshape({-1, parts.row}), packing);
  return take(all_to_all(packed), unpacking);
}

at::Tensor Group::exchange_slices(const at::Tensor& x, const std::vector<int64_t>& sent,
                                  const std::vector<int64_t>& expected, int64_t longest) const {
  std::vector<at::Tensor> parts = x.flatten().split_with_sizes(sent);
  const at::Tensor received = all_to_all(joined(parts, longest));
  for (int rank = 0; rank < size_; ++rank)
    parts[rank] = received.narrow(0, rank * longest, expected[rank]);
  return at::cat(parts);
}

// It shrinks only by much, so that sizes around a power of two have one capacity.
int64_t Group::capacity_for(const Parts& parts) const {
  Exchanges& before = exchanges_[Digest().add(parts.row)];
  if (std::exchange(before.longest, parts.longest) != parts.longest && before.capacity > 0)
    execution::routes_tokens() = true;
  const auto needed = static_cast<int64_t>(std::bit_ceil<uint64_t>(parts.longest / parts.row));
  if (needed > before.capacity || 4 * needed <= before.capacity) before.capacity = needed;
  return before.capacity;
}

Group::Parts Group::compare_parts(const std::vector<int64_t>& sent,
                                  const std::vector<int64_t>& expected, int64_t row) const {
  if (!channel_) return {std::max(std::ranges::max(sent), std::ranges::max(expected)), row};
  launch_deferred(false);
  channel_->meet("an all_to_all in parts");
  const at::Tensor all = channel_->gather(hlo::concat(hlo::concat(sent, expected), {row}));
  const std::vector<at::Tensor> both = all.split(size_, 1);
  const at::Tensor wrong = both[0].ne(both[1].t()).nonzero();
  if (wrong.size(0) > 0) {
    const auto from = wrong[0][0].item<int64_t>();
    const auto to = wrong[0][1].item<int64_t>();
    C10_THROW_ERROR(DistBackendError,
                    c10::str("The ranks disagree on an all_to_all: rank ", from, " sends ",
                             both[0][from][to].item<int64_t>(), " elements to rank ", to,
                             ", which expects ", both[1][to][from].item<int64_t>()));
  }
  const auto rows = both[2].accessor<int64_t, 2>();
  for (int rank = 0; rank < size_; ++rank) row = std::gcd(row, rows[rank][0]);
  return {both[0].max().item<int64_t>(), row};
}

}  // namespace torch_tpu::distributed
