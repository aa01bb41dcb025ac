#pragma once

#include <gmock/gmock.h>

#include <cstdint>

#include "gradwire/gradwire.h"

namespace gradwire::test {

inline constexpr gradwire_device cpu{GRADWIRE_CPU, 0};

inline void expect_ok(gradwire_status status) { EXPECT_EQ(status, GRADWIRE_OK) << gradwire_last_error(); }

inline void expect_refused(gradwire_status status, const char* cause) {
  EXPECT_EQ(status, GRADWIRE_ERROR_INVALID_ARGUMENT) << cause;
  EXPECT_THAT(gradwire_last_error(), testing::HasSubstr(cause));
}

/// A struct as a later release might declare it.
template <class Struct>
struct Newer {
  Struct known{.size = sizeof(Newer)};
  std::int64_t added = 0;
};

}  // namespace gradwire::test
