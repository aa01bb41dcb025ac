#pragma once

#include <memory>
#include <span>

#include "encode/codec_memory.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::native {

/// Encodes and decodes one layout on one kind of device, with residuals and segment histories that it does
/// not own. It checks no arguments.
class MessageCoder {
 public:
  MessageCoder(const MessageCoder&) = delete;
  MessageCoder& operator=(const MessageCoder&) = delete;
  virtual ~MessageCoder() = default;

  [[nodiscard]] const Layout& layout() const { return layout_; }

  // Both take a view for each of the layout's ranges.
  virtual void encode(std::span<const ConstView> gradients, View message, Stream stream) = 0;
  virtual void decode(ConstView messages, std::span<const View> results, float scale, HeaderPolicy headers,
                      Stream stream) = 0;

 protected:
  MessageCoder(Device device, Layout layout, const CodecMemory& shared);

  [[nodiscard]] int count_of(ConstView messages) const {
    return static_cast<int>(static_cast<std::int64_t>(messages.bytes()) / layout_.bytes());
  }

  Layout layout_;
  CodecMemory memory_;

 private:
  Buffer segments_;
  Buffer tile_tables_;
};

/// `shared` needs only the fields that coders may share. Of `options`, threads and simd are used.
[[nodiscard]] std::unique_ptr<MessageCoder> make_coder(Device device, Layout layout,
                                                       const CodecMemory& shared,
                                                       const CodecOptions& options);

std::unique_ptr<MessageCoder> make_cpu_coder(Layout layout, const CodecMemory& shared, Simd simd,
                                             int threads);
std::unique_ptr<MessageCoder> make_cuda_coder(Layout layout, const CodecMemory& shared, Device device);

/// Adds the squares of float32 `values` to `total`, both on one GPU.
void add_squares_on_gpu(ConstView values, double* total, Stream stream);

}  // namespace gradwire::native
