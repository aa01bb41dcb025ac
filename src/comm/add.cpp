#include "comm/add.hpp"

#include "core/floats.hpp"

namespace gradwire::comm {

void add(ConstView term, View sum, Stream stream) {
  if (sum.size == 0) return;
  if (sum.device.is_cuda()) {
    add_on_gpu(term, sum, stream);
    return;
  }
  with_gradient_type(sum.dtype, [&]<class T>(T /*type*/) {
    const auto* from = static_cast<const T*>(term.data);
    auto* to = static_cast<T*>(sum.data);
    for (std::int64_t i = 0, count = sum.size; i < count; ++i)
      to[i] = narrow<T>(widen(to[i]) + widen(from[i]));
  });
}

}  // namespace gradwire::comm
