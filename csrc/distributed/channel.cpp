#include "distributed/channel.h"

#include "base/text.h"
#include "distributed/rendezvous.h"

namespace torch_tpu::distributed {
namespace {

std::string disagreement(c10d::Backend& gloo, const std::string& description) {
  constexpr int64_t kLength = 240;
  std::string own = description;
  own.resize(kLength);
  at::Tensor mine = at::from_blob(own.data(), {kLength}, at::kByte);
  at::Tensor all = at::empty({gloo.getSize() * kLength}, at::kByte);
  gloo._allgather_base(all, mine)->wait();
  std::map<std::string, int> first_ranks;
  for (int rank = 0; rank < gloo.getSize(); ++rank) {
    const char* text = static_cast<const char*>(all.const_data_ptr()) + (rank * kLength);
    first_ranks.emplace(std::string(text, strnlen(text, kLength)), rank);
  }
  std::string message = "The ranks disagree on a collective:";
  for (const auto& [text, rank] : first_ranks) message += str("\n  rank ", rank, " is at ", text);
  if (first_ranks.size() == 1)
    message += "\nIn spmd_safe, all must run the same ops on the same shapes.";
  return message;
}

// A wait throws alike for its own timeout and for the work's failure.
bool finishes_within(c10d::Work& work, std::chrono::milliseconds time) {
  try {
    work.wait(time);
  } catch (const std::exception&) {
    if (!work.isCompleted()) return false;
    work.wait();
  }
  return true;
}

}  // namespace

at::Tensor host_bytes(const at::Tensor& x) {
  return at::empty(x.sizes(), x.scalar_type()).copy_(x).view({-1}).view(at::kByte);
}

void Channel::attempt(const std::function<void(const Patience&)>& work,
                      const std::string& purpose) {
  TORCH_CHECK_WITH(DistBackendError, failure_.empty(), "The process group has failed before. ",
                   failure_);
  try {
    work({str("the other ranks to reach ", purpose), timeout_});
  } catch (const std::exception& error) {
    failure_ = str("Rank ", gloo_->getRank(), " could not finish ", purpose,
                   ", since another rank has died or did not arrive in time: ", error.what());
    C10_THROW_ERROR(DistBackendError, failure_);
  }
}

void Channel::wait(const std::function<c10::intrusive_ptr<c10d::Work>()>& work,
                   const std::string& purpose) {
  attempt(
      [&](const Patience& patience) {
        const auto started = work();
        if (finishes_within(*started, patience.notice_time())) return;
        patience.give_notice();
        started->wait();  // Gloo keeps the timeout
      },
      purpose);
}

ops::Proposal Channel::meet(const ops::Proposal& own, int64_t abandoned,
                            const std::string& description) {
  while (true) {
    ops::Proposal met = own;
    const int id = launch_id(Digest().add(name_).high + ++rendezvous_count_);
    // An id from a later meeting for the same launch would not reach all of its ranks.
    if (met.launch_id == 0) met.launch_id = id;
    // A receive that is waited for with a shorter timeout would close Gloo's connections.
    attempt(
        [&](const Patience& patience) {
          auto merged = std::async(std::launch::async,
                                   [&] { return merge_all(*gloo_, kMeetingTag, met, abandoned); });
          if (merged.wait_for(patience.notice_time()) != std::future_status::ready)
            patience.give_notice();
          met = merged.get();
        },
        description);
    if (own.tentative || met.ops != ops::Proposal::kDiffers) return met;
    if (met.tentative) continue;  // those ranks come again, with less
    const std::string history =
        abandoned == 0 ? "" : str(", after an error has cost it ", abandoned, " collective(s)");
    C10_THROW_ERROR(DistBackendError, disagreement(*gloo_, description + history));
  }
}

at::Tensor Channel::gather(const std::vector<int64_t>& numbers) const {
  at::Tensor mine = at::tensor(numbers);
  at::Tensor all = at::empty({gloo_->getSize() * mine.numel()}, at::kLong);
  gloo_->_allgather_base(all, mine)->wait();
  return all.view({gloo_->getSize(), -1});
}

}  // namespace torch_tpu::distributed
