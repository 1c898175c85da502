#include "distributed/rendezvous.h"

namespace torch_tpu::distributed {
namespace {

using ops::Proposal;
using Fact = ops::Facts::value_type;

struct Header {
  int64_t code, ops, core, tentative, launch_id, abandoned, facts, lacks_quick, lacks_final;
};

// Nothing is sent for no bytes.
void exchange(c10d::Backend& gloo, int tag, int distance, std::span<std::byte> sent,
              std::span<std::byte> received) {
  const auto tensors = [](std::span<std::byte> bytes) {
    return std::vector{at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
  };
  const int size = gloo.getSize();
  std::vector<at::Tensor> in = tensors(received), out = tensors(sent);
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  if (!received.empty())
    works.push_back(gloo.recv(in, (gloo.getRank() + size - distance) % size, tag));
  if (!sent.empty()) works.push_back(gloo.send(out, (gloo.getRank() + distance) % size, tag));
  for (const auto& work : works) work->wait();
}

}  // namespace

// A rank may hear of another twice, so each field is merged in a way that this does not change.
Proposal merge_all(c10d::Backend& gloo, int tag, Proposal own, int64_t abandoned) {
  for (int distance = 1; distance < gloo.getSize(); distance *= 2) {
    std::vector<Fact> sent(own.facts.begin(), own.facts.end());
    Header ours{own.code,
                own.ops,
                own.core,
                own.tentative ? 1 : 0,
                own.launch_id,
                abandoned,
                std::ssize(sent),
                own.missing.quick ? 1 : 0,
                own.missing.final ? 1 : 0};
    Header theirs{};
    exchange(gloo, tag, distance, std::as_writable_bytes(std::span(&ours, 1)),
             std::as_writable_bytes(std::span(&theirs, 1)));
    std::vector<Fact> received(theirs.facts);
    exchange(gloo, tag, distance, std::as_writable_bytes(std::span(sent)),
             std::as_writable_bytes(std::span(received)));

    if (theirs.core != own.core || theirs.abandoned != abandoned) own.core = Proposal::kDiffers;
    if (theirs.ops != own.ops || own.core == Proposal::kDiffers) own.ops = Proposal::kDiffers;
    if (theirs.code != own.code || own.ops == Proposal::kDiffers) own.code = Proposal::kDiffers;
    own.tentative |= theirs.tentative != 0;
    own.missing.quick |= theirs.lacks_quick != 0;
    own.missing.final |= theirs.lacks_final != 0;
    own.launch_id = std::max(own.launch_id, static_cast<int>(theirs.launch_id));
    own.facts.insert(received.begin(), received.end());
  }
  return own;
}

}  // namespace torch_tpu::distributed
