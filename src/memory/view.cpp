#include "gradwire/view.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "memory/gpu_memory.hpp"

namespace gradwire {

void detail::check_range(std::int64_t offset, std::int64_t count, std::int64_t size) {
  if (offset < 0 || count < 0 || offset > size || count > size - offset) {
    fail(ErrorCode::invalid_argument, count, " elements from offset ", offset, " are outside a view of ",
         size);
  }
}

void detail::check_dtype(DType wanted, DType found) {
  if (wanted != found) {
    fail(ErrorCode::invalid_argument, "expected a ", name_of(wanted), " view, found ", name_of(found));
  }
}

void copy(ConstView from, View to, Stream stream) {
  if (from.dtype != to.dtype || from.size != to.size) {
    fail(ErrorCode::invalid_argument, "cannot copy ", from.size, " ", name_of(from.dtype), " elements to ",
         to.size, " ", name_of(to.dtype), " elements");
  }
  if (to.size == 0) return;
  if (from.device.is_cuda() || to.device.is_cuda()) {
    gpu::copy(to.device.is_cuda() ? to.device : from.device, from.data, to.data, to.bytes(), stream);
  } else {
    std::memmove(to.data, from.data, to.bytes());
  }
}

void zero(View view, Stream stream) {
  if (view.size == 0) return;
  if (view.device.is_cuda()) {
    gpu::zero(view.device, view.data, view.bytes(), stream);
  } else {
    std::memset(view.data, 0, view.bytes());
  }
}

}  // namespace gradwire
