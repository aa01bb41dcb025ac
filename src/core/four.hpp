#pragma once

#include <algorithm>
#include <type_traits>

#include "core/floats.hpp"

namespace gradwire {

/// Neighbouring values that a GPU moves with one instruction. There their address must be aligned.
template <class T>
struct alignas(4 * sizeof(T)) Four {
  T values[4];

#ifdef __CUDA_ARCH__
  using Bits = std::conditional_t<sizeof(T) == 4, uint4, std::conditional_t<sizeof(T) == 2, uint2, unsigned>>;

  // These two pass the L1 cache by, which then keeps what is read often. A plain assignment would be split
  // into four stores.
  GRADWIRE_HD static Four load(const T* from) {
    return __builtin_bit_cast(Four, __ldcg(reinterpret_cast<const Bits*>(from)));
  }
  GRADWIRE_HD void store(T* to) const {
    __stcg(reinterpret_cast<Bits*>(to), __builtin_bit_cast(Bits, *this));
  }
#else
  GRADWIRE_HD static Four load(const T* from) { return {{from[0], from[1], from[2], from[3]}}; }
  GRADWIRE_HD void store(T* to) const { std::copy_n(values, 4, to); }
#endif
};

}  // namespace gradwire
