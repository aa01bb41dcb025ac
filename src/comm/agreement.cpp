#include "comm/agreement.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::comm {

void succeed_or_fail_together(Transport& transport, const std::function<void()>& local) {
  struct Outcome {
    int code = 0;
    std::array<char, 508> text{};
  };
  Outcome mine;
  const auto note = [&](ErrorCode code, std::string_view text) {
    mine.code = static_cast<int>(code);
    text.copy(mine.text.data(), mine.text.size() - 1);
  };
  try {
    local();
  } catch (const Error& error) {
    note(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    note(ErrorCode::out_of_memory, "out of host memory");
  }
  const std::vector<Outcome> all = gather_records(transport, mine);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Outcome& outcome = all[rank];
    if (outcome.code != 0)
      fail(static_cast<ErrorCode>(outcome.code), "rank ", rank, ": ", outcome.text.data());
  }
}

void copy_from(Transport& transport, int source, std::span<const std::byte> mine,
               const std::function<std::span<std::byte>(std::size_t)>& resize) {
  constexpr std::int64_t piece_bytes = std::int64_t{4} << 20;
  using Digest = std::array<std::uint64_t, 2>;
  const std::vector<Digest> all = gather_records(transport, Digest{mine.size(), hash_in(empty_hash, mine)});
  if (std::ranges::count(all, all[source]) == transport.ranks()) return;

  const auto bytes = static_cast<std::int64_t>(all[source].front());
  const bool sends = transport.rank() == source;
  const bool receives = all[transport.rank()] != all[source];
  std::span<std::byte> room;
  Buffer staging;
  std::optional<OwnedStream> own_stream;
  succeed_or_fail_together(transport, [&] {
    if (receives) room = resize(bytes);
    staging = Buffer(transport.device(), DType::uint8, std::min(bytes, piece_bytes));
    own_stream.emplace(transport.device());
  });
  Stream stream = own_stream.value().get();
  for (std::int64_t first = 0; first < bytes; first += piece_bytes) {
    const View piece = staging.view().slice(0, std::min(bytes - first, piece_bytes));
    std::vector<ConstView> sent(all.size());
    std::vector<View> received(all.size());
    if (sends) copy({&mine[first], piece.size, DType::uint8, Device::cpu()}, piece, stream);
    for (std::size_t peer = 0; sends && peer < all.size(); ++peer) {
      if (all[peer] != all[source]) sent[peer] = piece;
    }
    if (receives) received[source] = piece;
    transport.all_to_all(sent, received, stream);
    transport.synchronize(stream);
    if (receives) copy(piece, {&room[first], piece.size, DType::uint8, Device::cpu()}, stream);
    synchronize(transport.device(), stream);
  }
}

}  // namespace gradwire::comm
