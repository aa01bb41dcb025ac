#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "gradwire/transport.hpp"

// Moving data of any size through a buffer of bounded size that the transport owns.
namespace gradwire::comm {

/// The most bytes that one rank puts into one piece. It is a multiple of 4, and the parts of all ranks
/// together fit an int.
[[nodiscard]] inline std::int64_t largest_part(int ranks) {
  // A piece is large enough to hide latency and small enough to stay in cache, until many ranks would make
  // its parts tiny.
  constexpr std::int64_t piece = 4 << 20;
  constexpr std::int64_t smallest_part = 64 << 10;
  const std::int64_t fits_int = std::numeric_limits<int>::max() / ranks;
  return std::min(std::max(piece / ranks, smallest_part), fits_int) / 4 * 4;
}

/// All-gathers the bytes `data` in pieces. `exchange` gets the start of `staging`, cut into equal parts of at
/// most `part_limit` bytes, and all-gathers it in place. The copies in and out are queued on `stream`.
template <class Exchange>
void gather_in_pieces(const Transport& transport, View data, View staging, std::int64_t part_limit,
                      Stream stream, Exchange exchange) {
  const int rank = transport.rank();
  const int ranks = transport.ranks();
  const std::int64_t whole_part = data.size / ranks;
  for (std::int64_t done = 0; done < whole_part; done += part_limit) {
    const std::int64_t part = std::min(part_limit, whole_part - done);
    const auto in_data = [&](int owner) { return data.slice((owner * whole_part) + done, part); };
    const auto in_staging = [&](int owner) { return staging.slice(owner * part, part); };
    copy(in_data(rank), in_staging(rank), stream);
    exchange(staging.slice(0, ranks * part));
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) copy(in_staging(peer), in_data(peer), stream);
    }
  }
}

}  // namespace gradwire::comm
