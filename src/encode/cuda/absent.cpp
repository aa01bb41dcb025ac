#include "core/fail.hpp"
#include "encode/message_coder.hpp"

namespace gradwire::native {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real function keeps the layout.
std::unique_ptr<MessageCoder> make_cuda_coder(Layout /*layout*/, const CodecMemory& /*shared*/,
                                              Device /*device*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void add_squares_on_gpu(ConstView /*values*/, double* /*total*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::native
