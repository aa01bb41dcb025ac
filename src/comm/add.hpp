#pragma once

#include <cstdint>

#include "gradwire/view.hpp"

namespace gradwire::comm {

/// `sum += term`, in stream order. Both are float32, of one size and on one device, and do not overlap.
void add(ConstView term, View sum, Stream stream);

/// cuda/ defines it.
void add_on_gpu(Device device, const float* term, float* sum, std::int64_t count, Stream stream);

}  // namespace gradwire::comm
