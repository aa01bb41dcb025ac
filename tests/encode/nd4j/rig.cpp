#include "encode/nd4j/rig.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/floats.hpp"

namespace gradwire::nd4j::test {
namespace {

constexpr std::size_t guard_bytes = 256;
constexpr std::uint8_t guard = 0x5A;
constexpr std::int32_t unwritten = 0x7B7B7B7B;

/// Of a value that the type holds.
std::uint64_t bits_in(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::float64:
      return std::bit_cast<std::uint64_t>(value);
    case DType::float32:
      return bits_of(single);
    case DType::bfloat16:
      return bits_of(single) >> 16;
    case DType::float16:
      return narrow<Float16>(single).bits + (std::isinf(value) ? 1 : 0);
    default:
      return static_cast<std::uint32_t>(static_cast<std::int32_t>(value));
  }
}

double value_in(DType dtype, std::uint64_t bits) {
  switch (dtype) {
    case DType::float64:
      return std::bit_cast<double>(bits);
    case DType::float32:
      return float_of(static_cast<std::uint32_t>(bits));
    case DType::bfloat16:
      return widen(BFloat16{static_cast<std::uint16_t>(bits)});
    case DType::float16:
      return widen(Float16{static_cast<std::uint16_t>(bits)});
    default:
      return static_cast<std::int32_t>(bits);
  }
}

}  // namespace

Guarded::Guarded(Device device, DType dtype, const Reals& values, int shift) {
  const std::size_t width = size_of(dtype);
  const std::size_t start = guard_bytes + (shift * width);
  std::vector<std::uint8_t> bytes(start + (values.size() * width) + guard_bytes, guard);
  for (std::size_t index = 0; index < values.size(); ++index) {
    const std::uint64_t bits = bits_in(dtype, values[index]);
    std::memcpy(&bytes[start + (index * width)], &bits, width);
  }
  memory_ = upload(bytes, device);
  view_ = {memory_.view().as<std::uint8_t>() + start, std::ssize(values), dtype, device};
}

Guarded::Guarded(Device device, const Message& message, int shift)
    : Guarded(device, DType::int32, Reals(message.begin(), message.end()), shift) {}

Reals Guarded::read(Stream stream) const {
  const auto bytes = download<std::uint8_t>(memory_.view(), stream);
  const std::uint8_t* at = &bytes[bytes.size() - guard_bytes - view_.bytes()];
  const auto is_guard = [](std::uint8_t byte) { return byte == guard; };
  EXPECT_TRUE(std::all_of(bytes.data(), at, is_guard)) << "written before the view";
  Reals values(view_.size);
  const std::size_t width = size_of(view_.dtype);
  for (double& value : values) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, at, width);
    value = value_in(view_.dtype, bits);
    at += width;
  }
  EXPECT_TRUE(std::all_of(at, at + guard_bytes, is_guard)) << "written past the view";
  return values;
}

std::vector<Rig> Rig::all(Device device, Stream stream, std::int64_t largest) {
  std::vector<Rig> rigs;
  rigs.emplace_back(device, stream, largest, CodecOptions{.threads = 3});
  if (!device.is_cuda())
    rigs.emplace_back(device, stream, largest, CodecOptions{.threads = 1, .simd = Simd::none});
  return rigs;
}

Encoded Rig::encode(const Reals& values, const EncodeOptions& options, const Reals& gradient) {
  const Guarded residual(device, dtype, values, shift);
  const Guarded addend(device, gradient_type.value_or(dtype), gradient, gradient_shift);
  const Guarded room(device,
                     Message(max_message_words(options.format, std::ssize(values), options.limit), unwritten),
                     shift);
  const auto added = gradient.empty() ? std::nullopt : std::optional<ConstView>(addend.view());
  codec.count(residual.view(), added, options, stream);
  const Counts foreseen = codec.counts(stream);
  codec.encode(residual.view(), added, room.view(), options, stream);
  const Counts counts = codec.counts(stream);
  EXPECT_EQ(std::tie(foreseen.found, foreseen.entries, foreseen.words, foreseen.threshold),
            std::tie(counts.found, counts.entries, counts.words, counts.threshold));

  const Reals words = room.read(stream);
  const auto end = words.begin() + std::min(counts.words, std::ssize(words));
  EXPECT_EQ(std::count(end, words.end(), unwritten), std::ssize(words) - counts.words);
  EXPECT_EQ(words[2], bits_of(counts.threshold));
  return {Message(words.begin(), end), residual.read(stream), counts.found, counts.entries};
}

Reals Rig::decode(const Reals& target, const std::vector<Message>& messages, const DecodeOptions& options) {
  const Guarded sums(device, dtype, target, shift);
  std::vector<Guarded> placed;
  std::vector<ConstView> views;
  views.reserve(messages.size());
  for (const Message& message : messages) views.push_back(placed.emplace_back(device, message, shift).view());
  codec.decode(views, sums.view(), options, stream);
  Reals result = sums.read(stream);
  codec.check();
  return result;
}

testing::AssertionResult same(const Reals& found, const Reals& expected) {
  if (found.size() != expected.size()) {
    return testing::AssertionFailure() << "the size is " << found.size() << ", not " << expected.size();
  }
  const auto bits = exact(found);
  const auto index = static_cast<std::size_t>(
      std::mismatch(bits.begin(), bits.end(), exact(expected).begin()).first - bits.begin());
  if (index == found.size()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << index << " is " << found[index] << ", not "
                                     << expected[index];
}

testing::AssertionResult same(const Encoded& found, const Encoded& expected) {
  if (found.found != expected.found || found.entries != expected.entries) {
    return testing::AssertionFailure() << "sent " << found.entries << " of " << found.found << ", not "
                                       << expected.entries << " of " << expected.found;
  }
  auto messages = same(Reals(found.message.begin(), found.message.end()),
                       Reals(expected.message.begin(), expected.message.end()));
  return messages ? same(found.residual, expected.residual) << " in the residual"
                  : messages << " in the message";
}

}  // namespace gradwire::nd4j::test
