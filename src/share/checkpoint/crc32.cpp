#include "share/checkpoint/crc32.hpp"

#include <array>

namespace gradwire::checkpoint {
namespace {

constexpr std::size_t stride = 16;

/// tables[n][b] is what the byte b adds to the remainder when n more bytes follow it.
constexpr auto tables = [] {
  std::array<std::array<std::uint32_t, 256>, stride> result{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : result) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1U) * 0xEDB88320U);
      table[byte] = remainder;
    }
  }
  return result;
}();

}  // namespace

std::uint32_t crc32(std::uint32_t crc, std::span<const std::byte> data) {
  std::uint32_t remainder = ~crc;
  for (; data.size() >= stride; data = data.subspan(stride)) {
    std::uint32_t next = 0;
    // Backwards, so that only the last four look-ups wait for the previous round.
#pragma GCC unroll 16
    for (std::size_t following = 0; following < stride; ++following) {
      const std::size_t index = stride - 1 - following;
      const std::uint32_t carried = index < 4 ? (remainder >> (8 * index)) & 0xFFU : 0;
      next ^= tables[following][std::to_integer<std::uint32_t>(data[index]) ^ carried];
    }
    remainder = next;
  }
  for (const std::byte byte : data) {
    remainder = (remainder >> 8) ^ tables[0][(remainder ^ std::to_integer<std::uint32_t>(byte)) & 0xFFU];
  }
  return ~remainder;
}

}  // namespace gradwire::checkpoint
