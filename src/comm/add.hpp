#pragma once

#include "gradwire/view.hpp"

namespace gradwire::comm {

/// `sum += term`, in stream order. Both have one gradient type, one size and one device, and do not overlap.
void add(ConstView term, View sum, Stream stream);

/// The first `elements` of a float32 scratch array, as values of a gradient type.
[[nodiscard]] inline View terms_in(View scratch, DType dtype, std::int64_t elements) {
  return {scratch.data, elements, dtype, scratch.device};
}

/// cuda/ defines it.
void add_on_gpu(ConstView term, View sum, Stream stream);

}  // namespace gradwire::comm
