#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "core/floats.hpp"

namespace gradwire::test {

/// Equal bits, which == is not for zeros and NaN.
inline testing::AssertionResult same_bits(const std::vector<float>& left, const std::vector<float>& right) {
  if (left.size() != right.size())
    return testing::AssertionFailure() << left.size() << " and " << right.size() << " elements";
  for (std::size_t index = 0; index < left.size(); ++index) {
    if (bits_of(left[index]) != bits_of(right[index])) {
      return testing::AssertionFailure()
             << "element " << index << " is " << left[index] << " and " << right[index];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace gradwire::test
