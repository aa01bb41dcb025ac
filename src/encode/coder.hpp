#pragma once

#include <memory>

#include "encode/backend.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::native {

/// Encodes and decodes one layout, with residuals and states that it does not own. It checks no arguments.
class Coder {
 public:
  /// `shared` needs only the fields that coders may share. Of `options` it uses threads and simd.
  Coder(Device device, Layout layout, CodecMemory shared, const CodecOptions& options);
  Coder(const Coder&) = delete;
  Coder& operator=(const Coder&) = delete;
  ~Coder() = default;

  [[nodiscard]] const Layout& layout() const { return layout_; }

  /// There is a view for each run.
  void encode(std::span<const ConstView> gradients, View message, Stream stream) {
    backend_->encode(gradients, static_cast<Word*>(message.data), stream);
  }
  void decode(ConstView messages, std::span<const View> results, float scale, Stream stream) {
    const auto count = static_cast<int>(static_cast<std::int64_t>(messages.bytes()) / layout_.bytes());
    backend_->decode(static_cast<const Word*>(messages.data), count, results, scale, stream);
  }

 private:
  Layout layout_;
  Buffer segments_;
  Buffer tile_tables_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace gradwire::native
