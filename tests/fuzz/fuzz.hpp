#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>

#include "gradwire/error.hpp"

namespace gradwire::fuzz {

using Bytes = std::span<const std::uint8_t>;

/// Each target defines this. An exception that leaves it is a finding.
void try_input(Bytes input);

inline void require(bool holds, const char* what) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "not so: %s\n", what));
  std::abort();
}

/// How often `accepts` has returned true.
inline std::int64_t accepted_reads = 0;

/// Whether `read` succeeds. It may fail only by blaming its input.
template <class Read>
bool accepts(Read read) {
  try {
    read();
    ++accepted_reads;
    return true;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_message && error.code() != ErrorCode::mismatch) throw;
    return false;
  }
}

/// The path of a file in memory that holds `content` until the next call.
inline std::filesystem::path file_with(Bytes content) {
  static const int file = memfd_create("input", 0);
  const auto size = static_cast<ssize_t>(content.size());
  require(ftruncate(file, size) == 0 && pwrite(file, content.data(), content.size(), 0) == size,
          "the input can be written to a file");
  return "/proc/self/fd/" + std::to_string(file);
}

}  // namespace gradwire::fuzz
