#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

#include "encode/nd4j/rig.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::nd4j::test {
namespace {

using testing::ElementsAre;

constexpr int lengths[] = {0, 1, 15, 16, 17, 31, 33, 1023, 1025, 4096, 16384, 37001};
constexpr int longest = 37001;
constexpr std::int32_t one = 0x3F800000;

using Nd4jCodec = DeviceTest;

/// A run of bitmaps, lists side by side, and runs that start and end inside a batch of 8 and span two.
std::vector<Message> mixed_messages(std::int64_t size, std::string_view formats = "bbllbbbbbbl") {
  std::vector<Message> messages;
  for (const char format : formats) {
    const auto seed = static_cast<unsigned>(messages.size());
    const EncodeOptions options{format == 'b' ? Format::bitmap : Format::threshold, 0.3 + (0.17 * seed)};
    Message message =
        reference_encode(DType::float32, sample(DType::float32, size, 1, seed), {}, options).message;
    if (format == 'l') std::shuffle(message.begin() + header_words, message.end(), std::mt19937(seed));
    messages.push_back(std::move(message));
  }
  return messages;
}

TEST_P(Nd4jCodec, EncodesLikeTheReferenceForEveryTypeLengthAndAlignment) {
  std::vector<Rig> rigs = Rig::all(device(), stream(), longest);
  unsigned seed = 0;
  for (const DType dtype : value_types) {
    for (const int size : lengths) {
      const EncodeOptions all_options[] = {{.threshold = 0.7},
                                           {.threshold = 0.1, .limit = size / 3},
                                           {.threshold = 2.6, .limit = size / 16},
                                           {.format = Format::bitmap, .threshold = 0.7},
                                           {.relative = 0.5}};
      for (const EncodeOptions& options : all_options) {
        const Reals values = sample(dtype, size, options.threshold, ++seed);
        for (const Reals& gradient : {Reals{}, sample(dtype, size, 1, ~seed)}) {
          const Encoded expected = reference_encode(dtype, values, gradient, options);
          for (Rig& rig : rigs) {
            rig.dtype = dtype;
            rig.shift = seed % 3 == 0 ? static_cast<int>(seed % 7) : 0;
            rig.gradient_shift = seed % 4 == 0 ? 1 : 0;
            ASSERT_TRUE(same(rig.encode(values, options, gradient), expected))
                << name_of(dtype) << ", " << size << " elements, seed " << seed;
          }
        }
      }
    }
  }
}

TEST_P(Nd4jCodec, AddsA16BitGradientToFloat32Values) {
  const Reals values = sample(DType::float32, longest, 1, 1);
  for (Rig& rig : Rig::all(device(), stream(), longest)) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      rig.gradient_type = dtype;
      const Reals gradient = sample(dtype, longest, 1, 2);
      for (const EncodeOptions& options :
           {EncodeOptions{Format::bitmap, 1.1}, EncodeOptions{.relative = 0.9}}) {
        EXPECT_TRUE(same(rig.encode(values, options, gradient),
                         reference_encode(rig.dtype, values, gradient, options)));
      }
    }
  }
}

TEST_P(Nd4jCodec, DecodesLikeTheReferenceInTheOrderOfTheMessages) {
  std::vector<Rig> rigs = Rig::all(device(), stream(), longest);
  for (const int size : lengths) {
    const std::pair<std::vector<Message>, DecodeOptions> calls[] = {
        {mixed_messages(size), {.scale = -1.0 / 3}},
        {mixed_messages(size, "lbl"), {}},
        {mixed_messages(size, "bbbbbbbbb"), {.scale = 2e4, .format = Format::bitmap}},
        {mixed_messages(size, "ll"), {.scale = 1e-40, .format = Format::threshold}}};
    for (const DType dtype : value_types) {
      const Reals target = sample(dtype, size, 1, 99);
      for (const auto& [messages, options] : calls) {
        const Reals expected = reference_decode(dtype, target, messages, options.scale);
        for (Rig& rig : rigs) {
          rig.dtype = dtype;
          rig.shift = size == 1025 || messages.size() == 3 ? 1 : 0;
          ASSERT_TRUE(same(rig.decode(target, messages, options), expected))
              << name_of(dtype) << ", " << size << " elements, " << messages.size() << " messages";
        }
      }
    }
  }
}

// Long enough for threads, for two rounds of the GPU's scan, and for its blocks to take several turns.
TEST_P(Nd4jCodec, HandlesALongVector) {
  const int size = device().is_cuda() ? (1 << 24) + 20'005 : (1 << 20) + 5;
  const Reals values = sample(DType::float32, size, 1, 5);
  Rig rig(device(), stream(), size, {.threads = 3});
  std::vector<Message> messages;
  for (const EncodeOptions& options :
       {EncodeOptions{Format::bitmap, 1}, EncodeOptions{.threshold = 1, .limit = size / 4},
        EncodeOptions{.relative = 0.5}, EncodeOptions{Format::bitmap, 2}}) {
    const Encoded encoded = rig.encode(values, options);
    ASSERT_TRUE(same(encoded, reference_encode(rig.dtype, values, {}, options)));
    messages.push_back(encoded.message);
  }
  EXPECT_TRUE(same(rig.decode(values, messages), reference_decode(rig.dtype, values, messages)));
}

TEST_P(Nd4jCodec, SendsALoneHitAndAnEmptyMessage) {
  Rig rig(device(), stream(), 3);
  EXPECT_TRUE(same(rig.encode({0, 5, 0}, {.threshold = 1}), {{1, 3, one, 0, 2}, {0, 4, 0}, 1, 1}));
  EXPECT_TRUE(
      same(rig.encode({2, 5, 0}, {.threshold = 1, .limit = 1}), {{1, 3, one, 0, 1}, {1, 5, 0}, 2, 1}));
  EXPECT_TRUE(same(rig.encode({0, 0.5, 0}, {.threshold = 1}), {{0, 3, one, 0}, {0, 0.5, 0}, 0, 0}));
}

TEST_P(Nd4jCodec, ComparesWithTheThresholdOfTheHeader) {
  Rig rig(device(), stream(), 2);
  for (const DType dtype : {DType::float32, DType::float64}) {
    rig.dtype = dtype;
    EXPECT_THAT(rig.encode({0.7F, -0.7F}, {.threshold = 0.7}).residual, ElementsAre(0, 0));
  }
  rig.dtype = DType::bfloat16;
  EXPECT_EQ(rig.encode({1, 1}, {.threshold = 1.001}).found, 0) << "the threshold was rounded to 16 bits";
}

TEST_P(Nd4jCodec, ALimitDelaysLateIndicesAndLosesNothing) {
  Rig rig(device(), stream(), 10);
  Reals residual(10, 1.25);
  Reals received(10);
  for (const int waiting : {10, 7, 4, 1, 0}) {
    const Encoded encoded = rig.encode(residual, {.threshold = 1, .limit = 3});
    EXPECT_EQ(encoded.found, waiting);
    received = rig.decode(received, {encoded.message});
    residual = encoded.residual;
  }
  EXPECT_EQ(received, Reals(10, 1));
  EXPECT_EQ(residual, Reals(10, 0.25));
}

TEST_P(Nd4jCodec, HitsPastTheLimitKeepBitsThatARefundWouldChange) {
  constexpr float odd = 0x1.000002p24F;
  static_assert((odd - 1) + 1 != odd);
  Reals values(48, odd);
  values[1] = values[41] = -odd;
  Reals expected = values;
  expected[0] = odd - 1;
  expected[1] = 1 - odd;
  for (Rig& rig : Rig::all(device(), stream(), 48)) {
    EXPECT_TRUE(
        same(rig.encode(values, {.threshold = 1, .limit = 2}), {{2, 48, one, 0, 1, -2}, expected, 48, 2}));
  }
}

TEST_P(Nd4jCodec, FitsItsRoomAtEveryDensity) {
  constexpr int size = 4096;
  constexpr int limit = size / 16;
  Rig rig(device(), stream(), size);
  for (const int hits : {4, size, limit - 1, limit, limit + 1}) {
    Reals values(size);
    std::fill_n(values.rbegin(), hits, -1);
    const Encoded list = rig.encode(values, {.threshold = 1, .limit = limit});
    EXPECT_EQ(list.message.size(), header_words + std::min(hits, limit));
    const Encoded bitmap = rig.encode(list.residual, {Format::bitmap, 1});
    EXPECT_EQ(rig.decode(Reals(size), {list.message, bitmap.message}), values);
  }
}

TEST_P(Nd4jCodec, ARelativeThresholdFollowsTheFinitePeak) {
  Rig rig(device(), stream(), 40);
  const std::int32_t six = std::bit_cast<std::int32_t>(6.0F);
  EXPECT_THAT(rig.encode({5.5, -8, 6, NAN, INFINITY}, {.relative = 0.25}).message,
              ElementsAre(3, 5, six, 0, -2, 3, 5));
  for (const Format format : {Format::threshold, Format::bitmap}) {
    const Encoded zeros = rig.encode(Reals(40), {.format = format, .relative = 0.1});
    EXPECT_EQ(inspect_message(view_of(zeros.message)).entries, 0);
  }
  rig.dtype = DType::float64;
  EXPECT_EQ(rig.encode({0.1, 0.05}, {.relative = 0}).entries, 1) << "0.1 rounds up in float32";
  EXPECT_EQ(rig.encode({1e300, 1}, {.relative = 0}).message[2], std::bit_cast<std::int32_t>(FLT_MAX));
}

TEST_P(Nd4jCodec, UntouchedElementsKeepEveryBit) {
  // Signalling NaNs and negative zeros in every type, then a hit in the same word.
  std::vector<std::uint8_t> bytes;
  const auto append = [&](std::uint64_t bits, DType dtype) {
    for (std::size_t byte = 0; byte < size_of(dtype); ++byte) bytes.push_back((bits >> (8 * byte)) & 0xFFU);
  };
  const std::pair<DType, std::uint64_t> infinities[] = {{DType::float32, 0x7F800000},
                                                        {DType::float64, 0x7FFULL << 52},
                                                        {DType::float16, 0x7C00},
                                                        {DType::bfloat16, 0x7F80}};
  for (const auto& [dtype, infinity] : infinities) {
    bytes.clear();
    for (int index = 0; index < 35; ++index) {
      const std::uint64_t kinds[] = {infinity + 1, 1ULL << ((8 * size_of(dtype)) - 1), infinity};
      append(kinds[index % 3], dtype);
    }
    for (Rig& rig : Rig::all(device(), stream(), 35)) {
      const Buffer memory = upload(bytes, device());
      const View values{memory.view().data, 35, dtype, device()};
      const Buffer message(device(), DType::int32, max_message_words(Format::bitmap, 35));
      rig.codec.encode(values, std::nullopt, message.view(), {Format::bitmap, 1}, stream());
      EXPECT_EQ(rig.codec.counts(stream()).entries, 11);
      rig.codec.decode(std::vector<ConstView>{message.view()}, values, {}, stream());
      EXPECT_EQ(download<std::uint8_t>(memory.view(), stream()), bytes) << name_of(dtype);
    }
  }
}

TEST_P(Nd4jCodec, AWarmStepAllocatesNothing) {
  Codec codec(device(), longest);
  const Guarded values(device(), DType::float32, sample(DType::float32, longest, 1, 1));
  const Buffer message(device(), DType::int32, max_message_words(Format::threshold, longest));
  const ConstView messages[] = {message.view()};
  const auto allocations_after_step = [&] {
    codec.count(values.view(), std::nullopt, {.relative = 0.5}, stream());
    codec.encode(values.view(), std::nullopt, message.view(), {.threshold = 1}, stream());
    codec.decode(messages, values.view(), {}, stream());
    return gradwire::test::heap_allocations() + buffer_allocations();
  };
  const std::int64_t warm = allocations_after_step();
  EXPECT_EQ(allocations_after_step(), warm);
  synchronize(device(), stream());
}

GRADWIRE_ON_ALL_DEVICES(Nd4jCodec);

}  // namespace
}  // namespace gradwire::nd4j::test
