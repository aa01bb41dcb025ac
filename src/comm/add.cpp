#include "comm/add.hpp"

namespace gradwire::comm {

void add(ConstView term, View sum, Stream stream) {
  if (sum.size == 0) return;
  const float* const from = term.as<float>();
  float* const to = sum.as<float>();
  if (sum.device.is_cuda()) {
    add_on_gpu(sum.device, from, to, sum.size, stream);
  } else {
    for (std::int64_t i = 0; i < sum.size; ++i) to[i] += from[i];
  }
}

}  // namespace gradwire::comm
