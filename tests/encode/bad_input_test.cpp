#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

using BadInput = DeviceTest;
constexpr auto invalid = ErrorCode::invalid_argument;
constexpr int elements = 30'000;

Bytes join(Bytes left, const Bytes& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

TEST_P(BadInput, SettingsAndTensorsAreChecked) {
  const auto making = [](const std::vector<TensorSpec>& tensors, double bits = 1) {
    return [=] { return Codec(device(), tensors, {.bits = bits}); };
  };
  for (const double bits : {0.0, -1.0, 0.019, 8.1, double{NAN}, double{INFINITY}}) {
    EXPECT_THAT(making({}, bits), fails_with(invalid, "bits must be from 0.02 to 8"));
  }
  EXPECT_THAT(making({{"a", 1}, {"a", 2}}), fails_with(invalid, "\"a\" is listed twice"));
  EXPECT_THAT(making({{"a", -1}}), fails_with(invalid, "has -1 elements"));
  EXPECT_THAT(making({{"a", 1}, {"b", INT64_MAX}}), fails_with(invalid, "2^40"));
  EXPECT_THAT(making({{"a", 1, DType::int32}}), fails_with(invalid, "int32"));
}

TEST_P(BadInput, ARefusedCallChangesNothing) {
  Codec codec(device(), {{"weight", elements}});
  const Buffer gradient = upload(Floats(elements, 1), device());
  const Buffer memory(device(), DType::uint8, codec.message_bytes() + 16);
  const View message = memory.view().slice(0, codec.message_bytes());
  const auto encoding = [&](ConstView from, View to) {
    return [=, &codec, this] { codec.encode({&from, 1}, to, stream()); };
  };
  View other = gradient.view();
  EXPECT_THAT(encoding(other.slice(0, 5), message),
              fails_with(invalid, "\"weight\" has 5 elements, not 30000"));
  other.dtype = DType::float16;
  EXPECT_THAT(encoding(other, message), fails_with(invalid, "is float16, not float32"));
  other = {gradient.view().data, elements, DType::float32, Device::cuda(7)};
  EXPECT_THAT(encoding(other, message), fails_with(invalid, "is on cuda:7"));
  EXPECT_THAT(encoding({nullptr, elements, DType::float32, device()}, message),
              fails_with(invalid, "is null"));
  EXPECT_THAT(encoding(gradient.view(), memory.view()), fails_with(invalid, "room for"));
  EXPECT_THAT(encoding(gradient.view(), memory.view().slice(4, message.size)),
              fails_with(invalid, "aligned"));
  EXPECT_THAT([&] { codec.encode({}, message, stream()); }, fails_with(invalid, "got 0 gradients for 1"));
  EXPECT_THAT([&] { return codec.dropped(0); }, fails_with(invalid, "track_dropped"));
  EXPECT_THAT([&] { return codec.residual(1); }, fails_with(invalid, "no tensor 1"));
  const CodecStats stats = codec.stats(stream());
  EXPECT_EQ(stats.steps, 0);
  EXPECT_EQ(stats.residual_norm, 0);
}

TEST_P(BadInput, WhatACallWritesMayNotOverlap) {
  Codec codec(device(), {{"a", elements}, {"b", elements}});
  const Buffer memory = Buffer::zeros(device(), DType::float32, std::int64_t{3} * elements);
  const auto tensor_at = [&](std::int64_t first) { return memory.view().slice(first, elements); };
  const View message{tensor_at(std::int64_t{2} * elements).data, codec.message_bytes(), DType::uint8,
                     device()};
  const auto encoding = [&](std::int64_t second) {
    return [&, second] {
      codec.encode(std::array<ConstView, 2>{tensor_at(0), tensor_at(second)}, message, stream());
    };
  };
  const auto decoding = [&](std::int64_t second) {
    return [&, second] { codec.decode(message, std::array{tensor_at(0), tensor_at(second)}, 1, stream()); };
  };
  EXPECT_THAT(encoding(elements + 1), fails_with(invalid, "gradient 1 and a message overlap"));
  encoding(0)();
  EXPECT_THAT(decoding(elements + 1), fails_with(invalid, "result 1 and a message overlap"));
  EXPECT_THAT(decoding(elements - 1), fails_with(invalid, "results 0 and 1 overlap"));
  decoding(elements)();
  EXPECT_EQ(codec.stats(stream()).steps, 1);
}

TEST_P(BadInput, ForeignMessagesAreNamed) {
  CodecRig rig(device(), stream(), elements);
  const Floats gradient = GradientSource(Pattern::gaussian, elements, 1).next(elements);
  const Bytes first = rig.encode(gradient);
  const Floats expected = rig.decode(first);
  const auto decoding = [&](const Bytes& second) {
    return [=, &rig] { return rig.decode(join(first, second)); };
  };
  EXPECT_THAT(decoding(rig.encode(gradient)),
              fails_with(ErrorCode::mismatch, "rank 1 is from step 1, but that of rank 0 is from step 0"));
  EXPECT_THAT(decoding(CodecRig(device(), stream(), elements + 1).encode(Floats(elements + 1))),
              fails_with(ErrorCode::mismatch, "rank 1 was made for other tensors"));
  Bytes newer = first;
  newer[4] = 9;
  EXPECT_THAT(decoding(newer), fails_with(ErrorCode::bad_message, "format version 9"));
  EXPECT_THAT(decoding(Bytes(first.size())), fails_with(ErrorCode::bad_message, "not a gradwire message"));
  EXPECT_THAT(decoding(Bytes(16)), fails_with(ErrorCode::bad_message, "not one or more messages"));
  EXPECT_TRUE(same_bits(rig.decode(first), expected));
}

// A sanitizer watches the reads; the rig watches the writes.
TEST_P(BadInput, DamagedSlotsStayInBounds) {
  std::mt19937 random(2);
  int refused = 0;
  for (const double bits : {0.3, 1.0, 8.0}) {
    CodecRig rig(device(), stream(), elements, {.bits = bits});
    const Bytes sound = rig.encode(GradientSource(Pattern::heavy_tailed, elements, 1).next(elements));
    for (int trial = 0; trial < 60; ++trial) {
      Bytes damaged = sound;
      const std::size_t reach = trial % 2 == 0 ? 48 : sound.size() - 24;
      for (int hit = 0; hit <= trial * trial / 20; ++hit) damaged[24 + (random() % reach)] = random();
      try {
        rig.decode(join(sound, damaged));
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("rank 1 is damaged"));
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 90);
}

TEST_P(BadInput, EveryFlipInAnUpperPartIsRefused) {
  // Long lists, short ones and bitmaps. The payload starts at word 6 + 2 + 2 + 8, with the ones of tile 0.
  for (const double bits : {1.0, 0.3, 2.0}) {
    CodecRig rig(device(), stream(), elements, {.bits = bits});
    const Bytes sound = rig.encode(GradientSource(Pattern::gaussian, elements, 1).next(elements));
    for (int bit = 0; bit < 120; bit += 7) {
      Bytes damaged = sound;
      damaged[(4 * 18) + (bit / 8)] ^= 1U << (bit % 8);
      EXPECT_THAT([&] { return rig.decode(damaged); }, fails_with(ErrorCode::bad_message, "is damaged"))
          << bits << ", bit " << bit;
    }
  }
}

TEST_P(BadInput, NoTensorsIsAValidMessage) {
  CodecRig rig(device(), stream(), 0);
  const Bytes message = rig.encode({});
  EXPECT_EQ(message.size(), 32);
  EXPECT_TRUE(rig.decode(message).empty());
  EXPECT_THAT([&] { return rig.decode(Bytes(32)); },
              fails_with(ErrorCode::bad_message, "not a gradwire message"));
}

GRADWIRE_ON_ALL_DEVICES(BadInput);

}  // namespace
}  // namespace gradwire::test
