#include "share/checkpoint/flat_state.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace gradwire::checkpoint {
namespace {

Device device_of(const Snapshot& snapshot, View TensorSnapshot::* member) {
  for (const TensorSnapshot& tensor : snapshot.tensors) {
    if ((tensor.*member).size > 0) return (tensor.*member).device;
  }
  return Device::cpu();
}

void upload(std::span<const std::byte> data, View target, Stream stream) {
  copy({data.data(), target.size, DType::uint8, Device::cpu()}, target, stream);
}

}  // namespace

std::vector<const TensorSnapshot*> by_name(const Snapshot& snapshot) {
  std::vector<const TensorSnapshot*> sorted;
  sorted.reserve(snapshot.tensors.size());
  for (const TensorSnapshot& tensor : snapshot.tensors) sorted.push_back(&tensor);
  std::ranges::sort(sorted, {}, &TensorSnapshot::name);
  return sorted;
}

FlatState::FlatState(const Snapshot& snapshot, View TensorSnapshot::* member)
    : device_(device_of(snapshot, member)), stream_(device_) {
  const auto is_absent = [&](const TensorSnapshot& tensor) { return (tensor.*member).size == 0; };
  if (std::ranges::all_of(snapshot.tensors, is_absent)) return;
  constexpr std::int64_t width = sizeof(float);
  for (const TensorSnapshot* tensor : by_name(snapshot)) {
    const View view = tensor->*member;
    if (view.size != tensor->elements || view.dtype != DType::float32) {
      fail(ErrorCode::invalid_argument, "the state of \"", tensor->name, "\" has ", view.size, " ",
           name_of(view.dtype), " elements, not ", tensor->elements, " of float32");
    }
    const Shard stripe = tensor->stripe;
    parts_.push_back({view.as_bytes(), stripe.first * width, (stripe.first + stripe.elements) * width});
    ends_.push_back(bytes() + (view.size * width));
  }
}

template <class Visit>
void FlatState::visit_range(std::int64_t offset, std::size_t count, bool stripes_only, Visit visit) const {
  const std::int64_t stop = offset + static_cast<std::int64_t>(count);
  for (auto end = std::ranges::upper_bound(ends_, offset); end != ends_.end(); ++end) {
    const Part& part = parts_[end - ends_.begin()];
    const std::int64_t start = *end - part.bytes.size;
    if (start >= stop) break;
    const std::int64_t from = std::max(offset, stripes_only ? start + part.stripe_begin : start);
    const std::int64_t to = std::min(stop, stripes_only ? start + part.stripe_end : *end);
    if (from < to) visit(part.bytes.slice(from - start, to - from), static_cast<std::size_t>(from - offset));
  }
  synchronize(device_, stream_.get());
}

void FlatState::read(std::int64_t offset, std::span<std::byte> target) const {
  visit_range(offset, target.size(), false, [&](View view, std::size_t position) {
    copy(view, {&target[position], view.size, DType::uint8, Device::cpu()}, stream_.get());
  });
}

void FlatState::write(std::int64_t offset, std::span<const std::byte> data) const {
  visit_range(offset, data.size(), false,
              [&](View view, std::size_t position) { upload(data.subspan(position), view, stream_.get()); });
}

void FlatState::write_stripes(std::int64_t offset, std::span<const std::byte> data) const {
  visit_range(offset, data.size(), true,
              [&](View view, std::size_t position) { upload(data.subspan(position), view, stream_.get()); });
}

void FlatState::clear() const {
  visit_range(0, bytes(), false, [&](View view, std::size_t /*position*/) { zero(view, stream_.get()); });
}

}  // namespace gradwire::checkpoint
