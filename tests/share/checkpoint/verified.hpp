#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "share/checkpoint/format.hpp"

namespace gradwire::test {

/// Verifies a checkpoint in memory, and gives its index. A read past the end fails the test.
inline Snapshot verified_index(std::span<const std::byte> file) {
  const auto read = [&](std::int64_t offset, std::span<std::byte> target) {
    ASSERT_LE(offset + target.size(), file.size());
    std::copy_n(file.begin() + offset, target.size(), target.begin());
  };
  return checkpoint::verify_file({"the sample", std::ssize(file), read}).index;
}

}  // namespace gradwire::test
