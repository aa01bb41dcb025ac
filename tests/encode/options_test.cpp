// Rounding toward zero, decay and fixed steps, and the inspection of what they write.

#include <map>

#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

using Options = DeviceTest;
constexpr int elements = (9 * 4096) + 5;

TEST_P(Options, AFixedStepFollowsThePlainFormula) {
  for (const Rounding rounding : {Rounding::nearest, Rounding::toward_zero}) {
    for (const float decay : {1.0F, 0.75F, 0.0F}) {
      constexpr float step = 0.125F;
      CodecRig rig(device(), stream(), elements,
                   {.bits = max_fixed_step_bits,
                    .rounding = rounding,
                    .decay = decay,
                    .step_size = step,
                    .track_dropped = true});
      GradientSource source(Pattern::heavy_tailed, elements, 1);
      Floats residual(elements);
      Floats dropped(elements);
      for (int call = 0; call < 3; ++call) {
        const Floats gradient = source.next(elements);
        Floats expected(elements);
        for (int index = 0; index < elements; ++index) {
          dropped[index] += residual[index] - (residual[index] * decay);
          const float sum = (residual[index] * decay) + gradient[index];
          expected[index] =
              step * (rounding == Rounding::nearest ? std::nearbyint(sum / step) : std::trunc(sum / step));
          residual[index] = sum - expected[index];
        }
        ASSERT_TRUE(rig.round_trip(gradient) == expected);
        ASSERT_TRUE(rig.residual() == residual);
      }
      EXPECT_TRUE(rig.dropped() == dropped);
      EXPECT_EQ(rig.stats().dropped_norm > 0, decay < 1);
    }
  }
}

TEST_P(Options, RoundingTowardZeroFillsItsBudgetAndMatchesTheReference) {
  constexpr int length = 100 * 4096;
  for (const Pattern pattern : {Pattern::gaussian, Pattern::heavy_tailed, Pattern::constant}) {
    CodecOptions options{.bits = 0.125, .rounding = Rounding::toward_zero, .decay = 0.99};
    CodecRig rig(device(), stream(), length, options);
    options.simd = Simd::none;
    CodecRig plain(Device::cpu(), nullptr, length, options);
    GradientSource source(pattern, length, 2);
    for (int step = 0; step < 12; ++step) {
      const Floats gradient = source.next(length);
      ASSERT_TRUE(rig.encode(gradient) == plain.encode(gradient)) << name_of(pattern) << ", step " << step;
    }
    EXPECT_TRUE(same_bits(rig.residual(), plain.residual()));
    EXPECT_GT(rig.stats().slot_fill, 0.8) << name_of(pattern);
    EXPECT_NEAR(rig.stats().dropped_norm, plain.stats().dropped_norm, 1e-6);
  }
}

TEST_P(Options, BadValuesAreRefused) {
  const auto making = [](const CodecOptions& options) {
    return [=] { return Codec(device(), {}, options); };
  };
  constexpr auto invalid = ErrorCode::invalid_argument;
  for (const double value : {0.0, -1.0, 1e-50, 1e39, double{NAN}, double{INFINITY}}) {
    EXPECT_THAT(making({.step_size = value}), fails_with(invalid, "step_size must be"));
  }
  for (const double value : {-0.1, 1.1, double{NAN}}) {
    EXPECT_THAT(making({.decay = value}), fails_with(invalid, "decay must be"));
  }
  EXPECT_THAT(making({.bits = 33, .step_size = 1}), fails_with(invalid, "0.02 to 32"));
}

TEST_P(Options, InspectionDescribesTheMessage) {
  const std::vector<TensorSpec> tensors{{"weight", elements}};
  const Floats gradient = GradientSource(Pattern::heavy_tailed, elements, 3).next(elements);
  CodecRig roomy(device(), stream(), tensors, {.bits = max_fixed_step_bits, .step_size = 2});
  const Bytes message = roomy.encode(gradient);
  const Floats decoded = roomy.decode(message);
  std::map<float, double> shares;
  for (const float value : decoded) shares[value / 2] += 1.0 / elements;
  double entropy = 0;
  for (const auto& [level, share] : shares) entropy -= share * std::log2(share);

  const MessageInfo info = inspect_message(view_of(message), tensors, max_fixed_step_bits);
  EXPECT_EQ(message_bytes(tensors, max_fixed_step_bits), message.size());
  EXPECT_EQ(info.entries, elements - std::ranges::count(decoded, 0.0F));
  EXPECT_EQ(info.largest_level, std::max(-shares.begin()->first, shares.rbegin()->first));
  EXPECT_EQ(info.smallest_step_size, 2);
  EXPECT_NEAR(info.entropy_bits, entropy, 1e-9);

  CodecRig tight(device(), stream(), tensors, {.bits = info.least_bits, .step_size = 2});
  EXPECT_TRUE(tight.round_trip(gradient) == decoded);
  EXPECT_EQ(tight.stats().slot_fill, 1);
  EXPECT_NEAR(tight.codec.message_bytes(), info.used_bytes, 16);
}

TEST_P(Options, ACheckedDecodeRefusesDamageAndLeavesTheTargetAlone) {
  CodecRig rig(device(), stream(), elements);
  const Bytes sound = rig.encode(GradientSource(Pattern::gaussian, elements, 4).next(elements));
  const Floats before(elements, 7);
  const Buffer target = upload(before, device());
  const auto decoding = [&](const Bytes& bytes) {
    return [&, bytes] {
      rig.codec.decode_checked(upload(bytes, device()).view(), std::array{target.view()}, 1, stream());
    };
  };
  // The magic number, version, flags, step size, first tile, an offset, a descriptor, an upper part, and the
  // end.
  for (const std::size_t byte : {0UL, 4UL, 9UL, 27UL, 29UL, 36UL, 48UL, 90UL, sound.size() - 1}) {
    Bytes damaged = sound;
    damaged[byte] ^= 0x80;
    EXPECT_THAT(decoding(damaged), fails_with(ErrorCode::bad_message, "rank 0")) << "byte " << byte;
  }
  EXPECT_THAT(decoding({sound.begin(), sound.end() - 16}),
              fails_with(ErrorCode::bad_message, "not one or more"));
  EXPECT_TRUE(download(target.view(), stream()) == before);
  decoding(sound)();
  EXPECT_TRUE(download(target.view(), stream()) == rig.decode(sound));
}

GRADWIRE_ON_ALL_DEVICES(Options);

}  // namespace
}  // namespace gradwire::test
