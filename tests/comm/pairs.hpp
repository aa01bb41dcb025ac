#pragma once

#include <functional>
#include <vector>

#include "support/ranks.hpp"

namespace gradwire::test {

using PairBytes = std::function<std::int64_t(int from, int to)>;

/// What `rank` sends or receives, in rank order. A fence byte follows each message, and spoils the alignment.
inline std::vector<std::uint8_t> fenced_messages(int rank, int ranks, bool sent, const PairBytes& bytes) {
  std::vector<std::uint8_t> all;
  for (int peer = 0; peer < ranks; ++peer) {
    const int from = sent ? rank : peer;
    const int to = sent ? peer : rank;
    const std::int64_t count = peer == rank ? 0 : bytes(from, to);
    const int shift = (37 * from) + (11 * to);
    for (std::int64_t i = 0; i < count; ++i)
      all.push_back(static_cast<std::uint8_t>(1 + ((i + shift) % 233)));
    all.push_back(0);
  }
  return all;
}

inline void expect_all_to_all(Transport& transport, Stream stream, const PairBytes& bytes) {
  const int rank = transport.rank();
  const std::vector expected = fenced_messages(rank, transport.ranks(), false, bytes);
  const Buffer out = upload(fenced_messages(rank, transport.ranks(), true, bytes), transport.device());
  const Buffer in = Buffer::zeros(transport.device(), DType::uint8, std::ssize(expected));
  std::vector<ConstView> sent;
  std::vector<View> received;
  std::int64_t out_offset = 0;
  std::int64_t in_offset = 0;
  for (int peer = 0; peer < transport.ranks(); ++peer) {
    sent.emplace_back(out.view().slice(out_offset, peer == rank ? 0 : bytes(rank, peer)));
    received.push_back(in.view().slice(in_offset, peer == rank ? 0 : bytes(peer, rank)));
    out_offset += sent.back().size + 1;
    in_offset += received.back().size + 1;
  }
  transport.all_to_all(sent, received, stream);
  transport.synchronize(stream);
  EXPECT_TRUE(download<std::uint8_t>(in.view(), stream) == expected) << in_offset << " bytes";
}

}  // namespace gradwire::test
