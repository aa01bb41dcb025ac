#pragma once

#include <numeric>
#include <vector>

#include "comm/calls.hpp"
#include "support/ranks.hpp"

// Small data whose value tells which rank and which round it came from.
namespace gradwire::test {

/// A float for each rank. This rank's holds `first + rank`, and the others 0.
inline std::vector<float> own_tag(const Transport& transport, float first) {
  std::vector<float> tags(static_cast<std::size_t>(transport.ranks()));
  tags[static_cast<std::size_t>(transport.rank())] = first + static_cast<float>(transport.rank());
  return tags;
}

/// What all_gather and all_reduce both make of own_tag.
inline std::vector<float> all_tags(const Transport& transport, float first) {
  std::vector<float> tags(static_cast<std::size_t>(transport.ranks()));
  std::iota(tags.begin(), tags.end(), first);
  return tags;
}

inline void expect_working(Transport& transport, Stream stream) {
  const Buffer data = upload(own_tag(transport, 1), transport.device());
  transport.all_gather(data.view(), stream);
  transport.synchronize(stream);
  EXPECT_EQ(download(data.view(), stream), all_tags(transport, 1));
}

inline void expect_refusal(Transport& transport, View data) {
  const auto refused = fails_with(ErrorCode::transport, "failed earlier");
  EXPECT_THAT([&] { transport.all_gather(data, nullptr); }, refused);
  EXPECT_THAT([&] { transport.all_to_all({}, {}, nullptr); }, refused);
  EXPECT_THAT([&] { transport.all_reduce(data, nullptr); }, refused);
  EXPECT_THAT([&] { transport.all_gather_host({}); }, refused);
  EXPECT_THAT([&] { transport.reserve(1); }, refused);
  EXPECT_THAT([&] { transport.synchronize(nullptr); }, refused);
}

}  // namespace gradwire::test
