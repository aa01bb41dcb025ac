#pragma once

#include <functional>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// Calls on a Sharer that are no part of the public API.
struct detail::SharerInternals {
  /// Sharer::set_bits for the tensors whose indices `find` gives, or for all if it gives none. What `find`
  /// throws, all ranks throw.
  static void set_bits(Sharer& sharer, double bits, Stream stream,
                       const std::function<std::vector<std::size_t>()>& find);

  /// Local. Waits until the residuals can be read, also after a peer was lost.
  static void wait_to_read(Sharer& sharer, Stream stream);
};

}  // namespace gradwire
