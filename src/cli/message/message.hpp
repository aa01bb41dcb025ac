#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "gradwire/buffer.hpp"
#include "gradwire/codec.hpp"
#include "gradwire/nd4j.hpp"

namespace gradwire::cli {

using Shape = std::vector<std::int64_t>;

/// The list of tensors that a native codec needs for one array. Throws ErrorCode::bad_message for a shape
/// that it cannot take.
[[nodiscard]] std::vector<TensorSpec> tensors_for(const Shape& shape);

/// One array's message, in any format, that has passed inspection.
class Message {
 public:
  using Info = std::variant<MessageInfo, nd4j::MessageInfo>;
  using Values = std::unique_ptr<float, void (*)(void*)>;

  /// Both throw as the codecs' inspection does.
  [[nodiscard]] static Message of_native(Buffer bytes, Shape shape, double bits);
  [[nodiscard]] static Message of_nd4j(Buffer words);

  [[nodiscard]] const Info& info() const { return info_; }
  [[nodiscard]] bool is_native() const { return std::holds_alternative<MessageInfo>(info_); }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t elements() const;
  /// The budget of a native message.
  [[nodiscard]] double bits() const { return bits_; }
  [[nodiscard]] std::span<const std::byte> bytes() const;

  /// The elements, in C order.
  [[nodiscard]] Values decode(int threads) const;

 private:
  Message(Buffer body, Shape shape, double bits, const Info& info);

  Buffer body_;
  Shape shape_;
  double bits_;
  Info info_;
};

}  // namespace gradwire::cli
