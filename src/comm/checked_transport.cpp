#include "comm/checked_transport.hpp"

#include "core/fail.hpp"

namespace gradwire::comm {
namespace {

void check_view(const char* call, View data, Device device) {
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

void CheckedTransport::check_usable() const {
  if (failure_) fail(ErrorCode::transport, "the ", name(), " transport failed earlier: ", *failure_);
}

void CheckedTransport::check_parts(const char* call, View data) const {
  if (data.size % size_ != 0) {
    fail(ErrorCode::invalid_argument, call, " cannot cut ", data.size, " elements into ", size_,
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

void CheckedTransport::reserve(std::size_t bytes) {
  check_usable();
  if (size_ > 1) do_reserve(bytes);
}

void CheckedTransport::all_gather(View data, Stream stream) {
  check_usable();
  check_caller(stream);
  check_view("all_gather", data, device());
  check_parts("all_gather", data);
  if (size_ > 1) attempt([&, bytes = data.as_bytes()] { do_all_gather(bytes, stream); });
}

void CheckedTransport::all_gather_uneven(View data, std::span<const std::int64_t> used, Stream stream) {
  check_usable();
  check_caller(stream);
  check_view("all_gather_uneven", data, device());
  check_parts("all_gather_uneven", data);
  if (used.size() != used_bytes_.size()) {
    fail(ErrorCode::invalid_argument, "all_gather_uneven got ", used.size(), " counts for ", size_, " ranks");
  }
  const std::int64_t part = data.size / size_;
  for (std::size_t rank = 0; rank < used.size(); ++rank) {
    if (used[rank] < 0 || used[rank] > part) {
      fail(ErrorCode::invalid_argument, "all_gather_uneven cannot take ", used[rank], " elements of rank ",
           rank, " from a part of ", part);
    }
    used_bytes_[rank] = used[rank] * static_cast<std::int64_t>(size_of(data.dtype));
  }
  if (size_ > 1) attempt([&] { do_all_gather_uneven(data.as_bytes(), used_bytes_, stream); });
}

void CheckedTransport::all_reduce(View data, Stream stream) {
  check_usable();
  check_caller(stream);
  check_view("all_reduce", data, device());
  detail::check_dtype(DType::float32, data.dtype);
  if (size_ > 1) attempt([&] { do_all_reduce(data, stream); });
}

void CheckedTransport::all_gather_host(View data) {
  check_usable();
  check_caller(nullptr);
  check_view("all_gather_host", data, Device::cpu());
  check_parts("all_gather_host", data);
  if (size_ > 1) attempt([&, bytes = data.as_bytes()] { do_all_gather_host(bytes); });
}

void CheckedTransport::synchronize(Stream stream) {
  check_usable();
  attempt([&] { do_synchronize(stream); });
}

void CheckedTransport::do_synchronize(Stream stream) { gradwire::synchronize(device(), stream, timeout()); }

}  // namespace gradwire::comm
