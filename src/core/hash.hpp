#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace gradwire {

inline constexpr std::uint64_t empty_hash = 0xCBF29CE484222325U;

/// Continues a 64-bit FNV-1a hash. Unlike std::hash it is the same on every machine.
template <class T>
[[nodiscard]] std::uint64_t hash_in(std::uint64_t hash, std::span<const T> values) {
  for (const std::byte byte : std::as_bytes(values))
    hash = (hash ^ std::to_integer<unsigned>(byte)) * 0x100000001B3U;
  return hash;
}

}  // namespace gradwire
