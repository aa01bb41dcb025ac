#include "cli/message/message.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::cli {

std::vector<TensorSpec> tensors_for(const Shape& shape) {
  constexpr std::int64_t max_elements = std::int64_t{1} << 40;
  std::int64_t product = 1;
  for (const std::int64_t dimension : shape) {
    if (dimension < 0 || dimension > max_elements / product) {
      throw Error(ErrorCode::bad_message,
                  fmt::format("the shape ({}) is outside the native format's 0 to 2^40 elements",
                              fmt::join(shape, ", ")));
    }
    product *= std::max<std::int64_t>(dimension, 1);
  }
  return {{"array", std::ranges::count(shape, 0) > 0 ? 0 : product}};
}

Message::Message(Buffer body, Shape shape, double bits, const Info& info)
    : body_(std::move(body)), shape_(std::move(shape)), bits_(bits), info_(info) {}

Message Message::of_native(Buffer bytes, Shape shape, double bits) {
  const MessageInfo info = inspect_message(bytes.view(), tensors_for(shape), bits);
  if (!info.finite) throw Error(ErrorCode::bad_message, "the message is marked as not finite");
  return {std::move(bytes), std::move(shape), bits, info};
}

Message Message::of_nd4j(Buffer words) {
  const nd4j::MessageInfo info = nd4j::inspect_message(words.view());
  return {std::move(words), {info.elements}, 0, info};
}

std::int64_t Message::elements() const {
  return std::visit([](const auto& info) { return info.elements; }, info_);
}

std::span<const std::byte> Message::bytes() const {
  return {static_cast<const std::byte*>(body_.view().data), body_.view().bytes()};
}

Message::Values Message::decode(int threads) const {
  // Pages of calloc take no memory until they are written, and a few ND4J words can stand for 8 GB of zeros.
  Values values(static_cast<float*>(std::calloc(static_cast<std::size_t>(elements()) + 1, sizeof(float))),
                &std::free);
  if (!values) {
    throw Error(ErrorCode::out_of_memory, fmt::format("out of memory for {} decoded elements", elements()));
  }
  const View target = view_of(values.get(), elements(), Device::cpu());
  if (is_native()) {
    // A decoder reads its steps from the message. Naming one here only allows budgets above max_bits.
    Codec codec(Device::cpu(), tensors_for(shape_), {.bits = bits_, .step_size = 1, .threads = threads});
    codec.decode(body_.view(), std::array{target}, 1, nullptr);
  } else {
    nd4j::Codec codec(Device::cpu(), elements(), {.threads = threads});
    codec.decode(std::array<ConstView, 1>{body_.view()}, target, {}, nullptr);
  }
  return values;
}

}  // namespace gradwire::cli
