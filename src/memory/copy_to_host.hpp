#pragma once

#include "gradwire/view.hpp"

namespace gradwire {

/// Copies after the work on `stream`, and waits with a deadline.
inline void copy_to_host(ConstView from, View to, Stream stream) {
  // A copy to pageable memory would wait for the stream by itself, and without a deadline.
  synchronize(from.device, stream);
  copy(from, to, stream);
  synchronize(from.device, stream);
}

}  // namespace gradwire
