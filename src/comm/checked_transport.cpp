#include "comm/checked_transport.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/device_scope.hpp"
#include "core/divide.hpp"
#include "core/fail.hpp"
#include "core/floats.hpp"

namespace gradwire::comm {
namespace {

void check_view(const char* call, ConstView data, Device device) {
  if (data.size < 0 || (data.size > 0 && data.data == nullptr)) {
    fail(ErrorCode::invalid_argument, call, " was given a view of ", data.size, " elements at ", data.data);
  }
  // An empty view lies nowhere.
  if (data.size > 0 && data.device != device) {
    fail(ErrorCode::invalid_argument, call, " needs data on ", name_of(device), ", not on ",
         name_of(data.device));
  }
}

}  // namespace

void check_timeout(Seconds timeout) {
  constexpr Seconds longest{1e9};
  const bool in_range = timeout.count() > 0 && timeout <= longest;
  if (!in_range) {
    fail(ErrorCode::invalid_argument, "the timeout must be above 0 and at most ", longest.count(), " s, not ",
         timeout.count());
  }
}

std::string this_host() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0) fail(ErrorCode::unavailable, "gethostname failed");
  return name.data();
}

View CheckedTransport::part_of(View data, int owner) const {
  const std::int64_t part = divide_up(data.size, ranks_);
  const std::int64_t first = std::min(owner * part, data.size);
  return data.slice(first, std::min(part, data.size - first));
}

void CheckedTransport::check_usable() const {
  if (failure_) fail(ErrorCode::transport, "the ", name(), " transport failed earlier: ", *failure_);
}

void CheckedTransport::check_parts(const char* call, View data) const {
  if (data.size % ranks_ != 0) {
    fail(ErrorCode::invalid_argument, call, " cannot cut ", data.size, " elements into ", ranks_,
         " equal parts");
  }
}

template <class Work>
void CheckedTransport::attempt(Work work) {
  try {
    work();
  } catch (const Error& error) {
    failure_ = error.what();
    give_up(error);
    throw;
  }
}

/// MPI and a caller's collectives may use CUDA, on whichever GPU is current.
template <class Work>
void CheckedTransport::run_collective(Device current, Work work) {
  if (ranks_ == 1) return;
  attempt([&] {
    const gpu::DeviceScope scope(current);
    work();
  });
}

/// Not at the start, which would take memory in the square of the number of in-process ranks.
void CheckedTransport::reserve_views() {
  sent_bytes_.resize(static_cast<std::size_t>(ranks_));
  received_bytes_.resize(sent_bytes_.size());
}

void CheckedTransport::reserve(std::size_t bytes) {
  check_usable();
  reserve_views();
  if (ranks_ > 1) do_reserve(bytes);
}

void CheckedTransport::all_gather(View data, Stream stream) {
  check_usable();
  check_caller(stream);
  check_view("all_gather", data, device());
  check_parts("all_gather", data);
  run_collective(device(), [&, bytes = data.as_bytes()] { do_all_gather(bytes, stream); });
}

void CheckedTransport::all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                                  Stream stream) {
  check_usable();
  check_caller(stream);
  reserve_views();
  if (sent.size() != sent_bytes_.size() || received.size() != sent_bytes_.size()) {
    fail(ErrorCode::invalid_argument, "all_to_all got ", sent.size(), " sent and ", received.size(),
         " received views for ", ranks_, " ranks");
  }
  for (int peer = 0; peer < ranks_; ++peer) {
    check_view("all_to_all", sent[peer], device());
    check_view("all_to_all", received[peer], device());
    sent_bytes_[peer] = sent[peer].as_bytes();
    received_bytes_[peer] = received[peer].as_bytes();
  }
  if (sent[rank_].size > 0 || received[rank_].size > 0) {
    fail(ErrorCode::invalid_argument, "all_to_all needs empty views for its own rank, ", rank_);
  }
  run_collective(device(), [&] { do_all_to_all(sent_bytes_, received_bytes_, stream); });
}

void CheckedTransport::all_reduce(View data, Stream stream) {
  check_usable();
  check_caller(stream);
  check_view("all_reduce", data, device());
  if (!is_gradient_type(data.dtype)) {
    fail(ErrorCode::invalid_argument, "the ", name(), " transport cannot sum ", name_of(data.dtype),
         "; all_reduce takes float32, float16 or bfloat16");
  }
  run_collective(device(), [&] { do_all_reduce(data, stream); });
}

void CheckedTransport::all_gather_host(View data) {
  check_usable();
  check_caller(nullptr);
  check_view("all_gather_host", data, Device::cpu());
  check_parts("all_gather_host", data);
  run_collective(gathers_host_on_device() ? device() : Device::cpu(),
                 [&, bytes = data.as_bytes()] { do_all_gather_host(bytes); });
}

void CheckedTransport::check(Stream stream) {
  check_usable();
  check_caller(stream);
  attempt([&] { do_check(); });
}

void CheckedTransport::synchronize(Stream stream) {
  check_usable();
  attempt([&] { do_synchronize(stream); });
}

void CheckedTransport::do_synchronize(Stream stream) { gradwire::synchronize(device(), stream, timeout()); }

}  // namespace gradwire::comm
