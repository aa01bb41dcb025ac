#pragma once

#include <functional>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// Calls on a Sharer that are no part of the public API.
struct detail::SharerInternals {
  /// Collective over `transport`, between steps. Plans anew for its ranks and for this budget, while the
  /// residuals stay in place. Buckets stay valid, and get new exchangers at their next start. It refuses a
  /// plan under which this rank could not deliver all of its residual.
  static void replan(Sharer& sharer, const std::shared_ptr<Transport>& transport, double bits, Stream stream);

  /// Sharer::set_bits for the tensors whose indices `find` gives, or for all if it gives none. What `find`
  /// throws, all ranks throw.
  static void set_bits(Sharer& sharer, double bits, Stream stream,
                       const std::function<std::vector<std::size_t>()>& find);

  /// Local. Waits until the residuals can be read, also after a peer was lost.
  static void wait_to_read(Sharer& sharer, Stream stream);
};

}  // namespace gradwire
