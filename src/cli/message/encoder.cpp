#include "cli/message/encoder.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cli/host.hpp"
#include "cli/refuse.hpp"

namespace gradwire::cli {
namespace {

Buffer read_all(ArrayReader& input, DType dtype) {
  Buffer values(Device::cpu(), dtype, input.size());
  input.read(0, values.view(), nullptr);
  return values;
}

std::span<float> floats_of(const Buffer& buffer) {
  return {buffer.view().as<float>(), static_cast<std::size_t>(buffer.size())};
}

/// As NumPy would index the element that comes `flat`-th in C order.
std::string index_text(std::int64_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = flat % shape[axis];
    flat /= shape[axis];
  }
  return fmt::format("({}{})", fmt::join(index, ", "), index.size() == 1 ? "," : "");
}

Buffer read_for_native(ArrayReader& input) {
  require_host_memory(input.size(), 2 * sizeof(float));  // With the codec's residual.
  Buffer buffer = read_all(input, DType::float32);
  const std::span<float> values = floats_of(buffer);
  const auto bad = std::ranges::find_if_not(values, [](float value) { return std::abs(value) < 0x1p127F; });
  if (bad != values.end()) {
    refuse(
        fmt::format("the value at index {} is {}; the native format takes finite values under 2^127 in size",
                    index_text(bad - values.begin(), input.shape()), *bad));
  }
  return buffer;
}

Encoded encode_native(const Buffer& values, const Shape& shape, const CodecOptions& options) {
  Codec codec(Device::cpu(), tensors_for(shape), options);
  Buffer bytes(Device::cpu(), DType::uint8, codec.message_bytes());
  codec.encode(std::array<ConstView, 1>{values.view()}, bytes.view(), nullptr);
  return {Message::of_native(std::move(bytes), shape, options.bits), codec.stats(nullptr).deferred_tiles};
}

/// A short array travels as float32, so it gets its rounding beforehand, as the start of a whole tile.
void round_short_array(const Buffer& values, const CodecOptions& options) {
  constexpr std::int64_t tile_elements = 4096;
  const Buffer tile = Buffer::zeros(Device::cpu(), DType::float32, tile_elements);
  copy(values.view(), tile.view().slice(0, values.size()), nullptr);
  const Message::Values rounded = encode_native(tile, {tile_elements}, options).message.decode(1);
  copy(view_of(rounded.get(), values.size(), Device::cpu()), values.view(), nullptr);
}

template <class T>
Norms take_residual_as(ArrayReader& input, const float* decoded, ArrayWriter* residual) {
  constexpr std::int64_t chunk_elements = 1 << 16;
  // The square of a float64 can overflow a double.
  long double input_squares = 0;
  long double residual_squares = 0;
  std::vector<T> chunk;
  for (std::int64_t done = 0; done < input.size(); done += chunk_elements) {
    chunk.resize(static_cast<std::size_t>(std::min(chunk_elements, input.size() - done)));
    input.read(done, view_of(chunk), nullptr);
    for (T& value : chunk) {
      input_squares += static_cast<long double>(value) * value;
      // An element that sent nothing keeps its bits, even those of a NaN.
      if (const float sent = *decoded++; sent != 0) value -= sent;
      residual_squares += static_cast<long double>(value) * value;
    }
    if (residual != nullptr) residual->append(view_of(chunk), nullptr);
  }
  return {static_cast<double>(std::sqrt(input_squares)), static_cast<double>(std::sqrt(residual_squares))};
}

}  // namespace

Encoded encode_to_budget(ArrayReader& input, double bits, int threads) {
  return encode_native(read_for_native(input), input.shape(),
                       {.bits = bits, .guard = false, .threads = threads});
}

Encoded encode_to_threshold(ArrayReader& input, double threshold, int threads) {
  const Buffer values = read_for_native(input);
  CodecOptions options{.bits = max_fixed_step_bits, .step_size = 2 * threshold, .threads = threads};
  const auto roomy = std::get<MessageInfo>(encode_native(values, input.shape(), options).message.info());
  if (roomy.largest_step_size == 0) round_short_array(values, options);
  options.bits = roomy.least_bits;
  return encode_native(values, input.shape(), options);
}

Encoded encode_nd4j(ArrayReader& input, const nd4j::EncodeOptions& options, int threads) {
  const std::int64_t most_words = nd4j::max_message_words(options.format, input.size(), options.limit);
  require_host_memory(input.size(), static_cast<double>(size_of(input.dtype())));
  const Buffer words(Device::cpu(), DType::int32, most_words);
  const Buffer values = read_all(input, input.dtype());
  nd4j::Codec codec(Device::cpu(), input.size(), {.threads = threads});
  codec.encode(values.view(), std::nullopt, words.view(), options, nullptr);
  return {Message::of_nd4j(words.slice(0, codec.counts(nullptr).words))};
}

DType residual_type(DType input) { return input == DType::float64 ? DType::float64 : DType::float32; }

Norms take_residual(ArrayReader& input, const Message& message, ArrayWriter* residual, int threads) {
  const Message::Values decoded = message.decode(threads);
  return residual_type(input.dtype()) == DType::float64
             ? take_residual_as<double>(input, decoded.get(), residual)
             : take_residual_as<float>(input, decoded.get(), residual);
}

}  // namespace gradwire::cli
