#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace gradwire::checkpoint {

/// Continues the CRC-32 that zlib computes, which starts at 0. The library itself does not link zlib.
[[nodiscard]] std::uint32_t crc32(std::uint32_t crc, std::span<const std::byte> data);

}  // namespace gradwire::checkpoint
