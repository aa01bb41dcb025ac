#pragma once

#include "core/fail.hpp"
#include "core/floats.hpp"
#include "gradwire/linalg.hpp"

// The element-wise operations, written once for both back ends.
namespace gradwire::linalg::detail {

struct Add {
  GRADWIRE_HD float operator()(float a, float b) const { return a + b; }
};

struct Multiply {
  GRADWIRE_HD float operator()(float a, float b) const { return a * b; }
};

struct Max {
  GRADWIRE_HD float operator()(float a, float b) const {
    const float larger = a > b ? a : b;
    // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN that both compilers take in any code.
    return a != a ? a : larger;
  }
};

struct WherePositive {
  GRADWIRE_HD float operator()(float a, float b) const { return b > 0 ? a : 0.0F; }
};

/// Calls `body` with the functor of `op`, so that the choice is made outside the loop.
template <class Body>
void with_functor(Binary op, const Body& body) {
  switch (op) {
    case Binary::add:
      return body(Add{});
    case Binary::multiply:
      return body(Multiply{});
    case Binary::max:
      return body(Max{});
    case Binary::where_positive:
      return body(WherePositive{});
  }
  fail(ErrorCode::invalid_argument, "apply: op ", static_cast<int>(op), " is unknown");
}

}  // namespace gradwire::linalg::detail
