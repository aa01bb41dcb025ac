// Properties of the native codec on random tensors and options. CTest fixes the seed; RC_PARAMS=seed=N, on
// the program itself, tries another.

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <utility>

#include "encode/codec_rig.hpp"

namespace gradwire::test {
namespace {

/// From `low` to `high`, both included. Unlike rc::gen::inRange alone, the first cases use the whole range
/// too.
int draw(const char* what, int low, int high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1)).as(what);
}

bool draw_flag(const char* what) { return draw(what, 0, 1) == 1; }

/// Often next to a length at which the layout changes.
int draw_length() {
  if (draw_flag("any length")) return draw("length", 0, 22000);
  return std::max(0, *rc::gen::element(0, 1024, 4096, 16384).as("edge") + draw("past the edge", -2, 2));
}

/// Draws tensors, options and a few steps of gradients, which the tensors' types hold exactly.
struct Scenario {
  Scenario() {
    for (int count = draw("tensors", 1, 4); count > 0; --count) {
      tensors.push_back({std::to_string(count), draw_length(), static_cast<DType>(draw("type", 0, 2))});
      elements += tensors.back().elements;
    }
    const float scale = std::ldexp(1.0F, draw("log2 of the scale", -12, 4));
    if (draw("step", 0, 2) == 2)
      options.step_size = scale * std::exp2(draw("3 log2 of the step", -48, 9) / 3.0);
    const double most = options.step_size ? max_fixed_step_bits : max_bits;
    options.bits = std::min(most, min_bits * std::pow(most / min_bits, draw("budget", 0, 20) / 20.0));
    options.rounding = draw_flag("toward zero") ? Rounding::toward_zero : Rounding::nearest;
    options.decay = *rc::gen::element(1.0, 1.0, 0.99, 0.5, 0.0).as("decay");
    options.guard = draw_flag("guard");
    options.threads = 1;
    options.track_dropped = true;

    const Pattern pattern = all_patterns.at(draw("pattern", 0, all_patterns.size() - 1));
    GradientSource source(pattern, elements, draw("seed", 0, 1000));
    for (int step = draw("steps", 1, 4); step > 0; --step) {
      gradients.push_back(in_own_types(source.next(elements, scale)));
    }
  }

  [[nodiscard]] Floats in_own_types(Floats values) const {
    auto next = values.begin();
    for (const TensorSpec& tensor : tensors) {
      with_gradient_type(tensor.dtype, [&]<class T>(T /*type*/) {
        for (float& value : std::span(next, tensor.elements))
          value = widen(narrow<T>(std::clamp(value, -6e4F, 6e4F)));
      });
      next += tensor.elements;
    }
    return values;
  }

  [[nodiscard]] CodecRig rig() const { return {Device::cpu(), nullptr, tensors, options}; }

  /// Its results are float32, and so not rounded again.
  [[nodiscard]] CodecRig float_decoder() const {
    std::vector<TensorSpec> wide = tensors;
    for (TensorSpec& tensor : wide) tensor.dtype = DType::float32;
    return {Device::cpu(), nullptr, wide, options};
  }

  std::vector<TensorSpec> tensors;
  std::size_t elements = 0;
  CodecOptions options;
  std::vector<Floats> gradients;
};

/// Whether `call` succeeds. It may fail only by blaming the message.
template <class Call>
bool accepts(Call call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    RC_ASSERT(error.code() == ErrorCode::bad_message || error.code() == ErrorCode::mismatch);
    return false;
  }
}

RC_GTEST_PROP(NativeCodec, GradientsEqualResultsPlusResidualPlusDropped, ()) {
  const Scenario scenario;
  CodecRig encoder = scenario.rig();
  CodecRig decoder = scenario.float_decoder();
  std::vector<double> balance(scenario.elements);
  std::vector<double> turnover(scenario.elements);
  const auto book = [&](const Floats& values, double sign) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      balance[index] += sign * values[index];
      turnover[index] += std::abs(values[index]);
    }
  };
  for (const Floats& gradient : scenario.gradients) {
    book(gradient, 1);
    book(decoder.decode(encoder.encode(gradient)), -1);
  }
  book(encoder.residual(), -1);
  book(encoder.dropped(), -1);

  // A step rounds at most five times, each time a value no larger than the turnover.
  const double tolerance = 5 * 0x1p-24 * static_cast<double>(scenario.gradients.size());
  std::size_t unbalanced = 0;
  for (std::size_t index = 0; index < balance.size(); ++index) {
    unbalanced += std::abs(balance[index]) <= tolerance * turnover[index] ? 0 : 1;
  }
  RC_ASSERT(unbalanced == 0U);
}

RC_GTEST_PROP(NativeCodec, AFixedStepSendsTheRoundedValuesAtTheLeastBudget, ()) {
  Scenario scenario;
  const float step = std::ldexp(1.0F, draw("log2 of the step", -20, 4));
  scenario.options.step_size = step;
  scenario.options.bits = max_fixed_step_bits;
  Floats expected = scenario.gradients.front();
  const Bytes roomy = scenario.rig().encode(expected);
  scenario.options.bits = inspect_message(view_of(roomy), scenario.tensors, max_fixed_step_bits).least_bits;
  const Floats sent = scenario.float_decoder().decode(scenario.rig().encode(expected));

  auto next = expected.begin();
  for (const TensorSpec& tensor : scenario.tensors) {
    for (float& value : std::span(next, tensor.elements)) {
      const float level = std::clamp(value / step, -32767.0F, 32767.0F);
      const bool nearest = scenario.options.rounding == Rounding::nearest;
      if (tensor.elements > 1024) value = step * (nearest ? std::rint(level) : std::trunc(level));
    }
    next += tensor.elements;
  }
  const bool as_expected = sent == expected;
  RC_ASSERT(as_expected);
}

void simd_equals_plain() {
  Scenario scenario;
  scenario.options.simd = Simd::none;
  CodecRig plain = scenario.rig();
  scenario.options.simd = Simd::avx2;
  scenario.options.threads = draw("threads", 1, 2);
  CodecRig simd = scenario.rig();
  for (const Floats& gradient : scenario.gradients) {
    const Bytes message = plain.encode(gradient);
    const bool same_message = simd.encode(gradient) == message;
    RC_ASSERT(same_message);
    RC_ASSERT(static_cast<bool>(same_bits(simd.decode(message, 0.3F), plain.decode(message, 0.3F))));
  }
  RC_ASSERT(static_cast<bool>(same_bits(simd.residual(), plain.residual())));
}

TEST(NativeCodec, Avx2EqualsPlain) {
  if (best_simd() != Simd::avx2) GTEST_SKIP() << "this CPU lacks AVX2";
  EXPECT_TRUE(rc::check(simd_equals_plain));
}

RC_GTEST_PROP(NativeCodec, InspectionAcceptsAndDescribesWhatEncodeWrites, ()) {
  const Scenario scenario;
  CodecRig encoder = scenario.rig();
  CodecRig decoder = scenario.float_decoder();
  std::int64_t step_number = 0;
  for (const Floats& gradient : scenario.gradients) {
    const Bytes message = encoder.encode(gradient);
    const MessageInfo info = inspect_message(view_of(message), scenario.tensors, scenario.options.bits);
    RC_ASSERT(std::ssize(message) == message_bytes(scenario.tensors, scenario.options.bits));
    RC_ASSERT(info.finite);
    RC_ASSERT(info.step_number == step_number);
    ++step_number;

    const Floats sent = decoder.decode(message);
    auto next = sent.begin();
    std::int64_t entries = 0;
    for (const TensorSpec& tensor : scenario.tensors) {
      entries +=
          tensor.elements - (tensor.elements > 1024 ? std::count(next, next + tensor.elements, 0.0F) : 0);
      next += tensor.elements;
    }
    RC_ASSERT(info.entries == entries);
  }
}

RC_GTEST_PROP(NativeCodec, AChangedMessageIsRefusedOrDecodesInBounds, ()) {
  const Scenario scenario;
  const Bytes original = scenario.rig().encode(scenario.gradients.front());
  constexpr float mark = 123;
  Floats target(scenario.elements + 1);
  std::vector<View> views;
  views.reserve(scenario.tensors.size());
  for (std::int64_t start = 0; const TensorSpec& tensor : scenario.tensors) {
    views.push_back(view_of(target).slice(std::exchange(start, start + tensor.elements), tensor.elements));
  }
  CodecRig decoder = scenario.float_decoder();

  for (int attempt = 0; attempt < 8; ++attempt) {
    Bytes message = original;
    // Half of the changes hit the first words, which hold the header and a directory.
    const int last = static_cast<int>(message.size()) - 1;
    message.at(draw("byte", 0, draw_flag("early") ? std::min(last, 63) : last)) ^= draw("bits", 1, 255);
    if (draw("cut", 0, 9) == 9) message.resize(draw("bytes left", 1, last));

    std::ranges::fill(target, mark);
    const Buffer aligned = upload(message, Device::cpu());
    const bool passes = accepts([&] { decoder.codec.decode_checked(aligned.view(), views, 1, nullptr); });
    if (attempt == 0) RC_TAG(passes ? "accepted" : "refused");
    RC_ASSERT(target.back() == mark);
    RC_ASSERT(passes || std::ranges::count(target, mark) == std::ssize(target));

    // The rig checks the bytes around each result.
    Floats unchecked;
    const bool decodes = accepts([&] { unchecked = decoder.decode(message); });
    RC_ASSERT(!passes || (decodes && same_bits(unchecked, {target.begin(), target.end() - 1})));
  }
}

}  // namespace
}  // namespace gradwire::test
