#include "execution/host_copies.h"

#include "base/policy.h"
#include "execution/launch.h"

namespace torch_tpu::execution {

using trace::ArrayRef;
using Bytes = std::vector<std::byte>;

bool is_worth_fetching(const trace::Array& output) {
  const int64_t bytes = output.type->bytes();
  return bytes > 0 && bytes <= policy::kMostFetchedBytes && output.holders > 0 &&
         output.written_to == nullptr && !output.producer->backward;
}

void fetch(trace::Lock& lock, int device, std::span<const ArrayRef> arrays) {
  const auto staging = std::make_shared<std::vector<Bytes>>();
  for (const ArrayRef& array : arrays) {
    const hlo::Type& type = *array->type;
    const hlo::Dims& dims = array->padding ? array->padding->bounds : type.dims;
    staging->emplace_back(hlo::product(dims) * byte_size(type.dtype));
  }
  {
    const trace::Unlocked unlocked(lock);
    report_faults(device, &arrays[0]->buffer);
    std::vector<pjrt::Event> copies;
    try {
      for (size_t i = 0; i < arrays.size(); ++i) {
        Bytes& bytes = (*staging)[i];
        if (!bytes.empty()) copies.push_back(arrays[i]->buffer.copy_to_host(bytes));
      }
      for (const pjrt::Event& copy : copies) copy.wait();
    } catch (...) {
      for (const pjrt::Event& copy : copies) copy.on_ready([staging] {});
      throw;
    }
  }
  for (size_t i = 0; i < arrays.size(); ++i) {
    Bytes bytes = std::move((*staging)[i]);
    if (const auto& padding = arrays[i]->padding) {
      const Bytes padded = std::exchange(bytes, Bytes(arrays[i]->type->bytes()));
      padding->strip(padded, bytes);
    }
    arrays[i]->host_copy = std::make_shared<const Bytes>(std::move(bytes));
  }
}

}  // namespace torch_tpu::execution
