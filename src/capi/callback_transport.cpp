#include "capi/callback_transport.hpp"

#include <cxxabi.h>

#include <thread>

#include "comm/add.hpp"
#include "comm/leak.hpp"
#include "core/divide.hpp"
#include "core/fail.hpp"

namespace gradwire::capi {
namespace {

using namespace std::chrono_literals;

int checked_ranks(const gradwire_collectives& calls) {
  if (calls.rank < 0 || calls.rank >= calls.ranks) {
    fail(ErrorCode::invalid_argument, "there is no rank ", calls.rank, " among ", calls.ranks);
  }
  if (calls.all_to_all == nullptr) fail(ErrorCode::invalid_argument, "the collectives have no all_to_all");
  return calls.ranks;
}

gradwire_bytes range_of(ConstView view) {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): C has one struct for both directions.
  return {const_cast<void*>(view.data), static_cast<std::int64_t>(view.bytes())};
}

}  // namespace

CallbackTransport::CallbackTransport(const gradwire_collectives& calls, TransportOptions options)
    : CheckedTransport(calls.rank, checked_ranks(calls), options, comm::this_host()),
      calls_(calls),
      sent_(static_cast<std::size_t>(calls.ranks)),
      received_(sent_.size()) {
  comm::check_timeout(options.timeout);
  require_available(options.device);
}

void CallbackTransport::detach() noexcept {
  detached_ = true;
  const auto deadline = std::chrono::steady_clock::now() + 1s;
  while (calling_ && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
}

template <class Function, class... Arguments>
void CallbackTransport::call(const char* what, Function function, Arguments... arguments) {
  // In this order, either detach sees the call or the call sees detach.
  calling_ = true;
  gradwire_status status = GRADWIRE_ERROR_TRANSPORT;
  const char* cause = "the transport was detached";
  try {
    if (!detached_) {
      status = function(calls_.context, arguments...);
      const bool explained = status != GRADWIRE_OK && calls_.last_error != nullptr;
      cause = explained ? calls_.last_error(calls_.context) : nullptr;
    }
  } catch (const abi::__forced_unwind&) {
    // A Python that is shutting down ends threads with pthread_exit. Unwinding further would abort the
    // process, which is about to end anyway.
    while (true) std::this_thread::sleep_for(1h);
  } catch (...) {
    cause = "it threw an exception";
    status = GRADWIRE_ERROR_TRANSPORT;
  }
  const std::string text = status == GRADWIRE_OK ? "" : cause != nullptr ? cause : concat("status ", status);
  calling_ = false;
  if (status == GRADWIRE_OK) return;
  callback_has_failed_ = true;
  fail(status == GRADWIRE_ERROR_TIMEOUT ? ErrorCode::timeout : ErrorCode::transport, what, " failed on rank ",
       rank(), ": ", text);
}

template <class Sent, class Received>
void CallbackTransport::exchange(Sent sent, Received received, Stream stream) {
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peer == rank()) continue;
    sent_[peer] = range_of(sent(peer));
    received_[peer] = range_of(received(peer));
  }
  wait_unless_queued(stream);
  call("all_to_all", calls_.all_to_all, sent_.data(), received_.data(), stream);
}

void CallbackTransport::wait_unless_queued(Stream stream) const {
  if (calls_.queued == 0) gradwire::synchronize(device(), stream, timeout());
}

View CallbackTransport::scratch(std::int64_t floats) {
  if (scratch_.size() < floats) scratch_ = Buffer(device(), DType::float32, floats);
  return scratch_.view().slice(0, floats);
}

void CallbackTransport::do_reserve(std::size_t bytes) {
  if (calls_.all_reduce != nullptr && calls_.all_reduce_16 != nullptr) return;
  const std::int64_t floats = divide_up(static_cast<std::int64_t>(bytes), sizeof(float));
  static_cast<void>(scratch(round_up(floats, ranks())));
}

void CallbackTransport::do_all_gather(View data, Stream stream) {
  if (calls_.all_gather != nullptr) {
    wait_unless_queued(stream);
    call("all_gather", calls_.all_gather, data.data, data.size, stream);
    return;
  }
  const auto part = [&](int owner) { return part_of(data, owner); };
  exchange([&](int /*peer*/) { return part(rank()); }, part, stream);
}

void CallbackTransport::do_all_to_all(std::span<const ConstView> sent, std::span<const View> received,
                                      Stream stream) {
  exchange([&](int peer) { return sent[peer]; }, [&](int peer) { return received[peer]; }, stream);
}

void CallbackTransport::do_all_reduce(View data, Stream stream) {
  const bool is_wide = data.dtype == DType::float32;
  if (is_wide && calls_.all_reduce != nullptr) {
    wait_unless_queued(stream);
    call("all_reduce", calls_.all_reduce, data.as<float>(), data.size, stream);
    return;
  }
  if (!is_wide && calls_.all_reduce_16 != nullptr) {
    const gradwire_dtype dtype = data.dtype == DType::float16 ? GRADWIRE_FLOAT16 : GRADWIRE_BFLOAT16;
    wait_unless_queued(stream);
    call("all_reduce_16", calls_.all_reduce_16, data.data, data.size, dtype, stream);
    return;
  }
  if (ranks() == 2 && !device().is_cuda()) {
    // Two ranks get the same sums from one swap, which sends no more than the two rounds below.
    const View term = comm::terms_in(scratch(divide_up(data.size, is_wide ? 1 : 2)), data.dtype, data.size);
    exchange([&](int /*peer*/) { return data; }, [&](int /*peer*/) { return term; }, stream);
    comm::add(term, data, stream);
    return;
  }
  // Each rank sums one part in rank order and hands it out, so the bits depend on no rank and no bucket.
  const std::int64_t length = divide_up(data.size, ranks());
  const auto part = [&](int owner) { return part_of(data, owner); };
  const View mine = part(rank());
  const View terms =
      comm::terms_in(scratch(divide_up(length, is_wide ? 1 : 2) * ranks()), data.dtype, length * ranks());
  const auto term = [&](int peer) { return terms.slice(peer * length, mine.size); };
  exchange(part, term, stream);
  for (int peer = 1; peer < rank(); ++peer) comm::add(term(peer), term(0), stream);
  if (rank() > 0) comm::add(term(0), mine, stream);
  for (int peer = rank() + 1; peer < ranks(); ++peer) comm::add(term(peer), mine, stream);
  exchange([&](int /*peer*/) { return mine; }, part, stream);
}

void CallbackTransport::do_all_gather_host(View data) {
  if (calls_.all_gather_host != nullptr) {
    call("all_gather_host", calls_.all_gather_host, data.data, data.size);
    return;
  }
  if (!device().is_cuda()) {
    do_all_gather(data, nullptr);
    return;
  }
  // A buffer of its own, since collectives that are queued on other streams may be using the scratch.
  if (staging_.size() < data.size) staging_ = Buffer(device(), DType::uint8, data.size);
  const View staged = staging_.view().slice(0, data.size);
  copy(data, staged, nullptr);
  do_all_gather(staged, nullptr);
  // A copy to pageable memory waits without a deadline.
  gradwire::synchronize(device(), nullptr, timeout());
  copy(staged, data, nullptr);
  gradwire::synchronize(device(), nullptr, timeout());
}

void CallbackTransport::give_up(const Error& /*cause*/) {
  // A callback that blocks has found the stream idle, and is done with the buffers when it returns.
  const bool may_be_in_use = calls_.queued != 0 || !callback_has_failed_;
  if (!device().is_cuda() || !may_be_in_use) return;
  comm::keep_until_exit(std::move(scratch_));
  comm::keep_until_exit(std::move(staging_));
}

}  // namespace gradwire::capi
