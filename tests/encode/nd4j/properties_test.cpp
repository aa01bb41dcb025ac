#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "encode/nd4j/rig.hpp"

namespace gradwire::nd4j::test {
namespace {

template <class T>
T any_under(T end, T first = 0) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(first, end));
}

EncodeOptions any_options(int size) {
  EncodeOptions options{any_under(2) == 0 ? Format::threshold : Format::bitmap, any_under(4000, 1) / 1000.0};
  if (options.format == Format::threshold && any_under(2) == 0) options.limit = any_under(size + 2);
  return options;
}

RC_GTEST_PROP(Nd4jProperties, EveryKernelEqualsTheReference, (unsigned seed)) {
  const int size = any_under(700);
  const DType dtype = value_types[any_under(4)];
  EncodeOptions options = any_options(size);
  if (any_under(4) == 0) options.relative = any_under(100) / 100.0;
  const Reals values = sample(dtype, size, options.threshold, seed);
  const Reals gradient = sample(dtype, size * any_under(2), options.threshold, ~seed);
  const Encoded expected = reference_encode(dtype, values, gradient, options);
  RC_ASSERT(inspect_message(view_of(expected.message), size).entries == expected.entries);
  for (Rig& rig : Rig::all(Device::cpu(), nullptr, size)) {
    rig.dtype = dtype;
    rig.shift = any_under(8);
    RC_ASSERT(static_cast<bool>(same(rig.encode(values, options, gradient), expected)));
    RC_ASSERT(exact(rig.decode(values, {expected.message})) ==
              exact(reference_decode(dtype, values, {expected.message})));
  }
}

RC_GTEST_PROP(Nd4jProperties, WhatIsNotSentStaysInTheResidual,
              (const std::vector<std::int16_t>& sixteenths)) {
  const auto size = static_cast<int>(sixteenths.size());
  Reals values(sixteenths.begin(), sixteenths.end());
  for (double& value : values) value /= 16;
  Rig rig(Device::cpu(), nullptr, size);
  Reals residual = values;
  std::vector<Message> messages;
  for (int round = any_under(12); round > 0; --round) {
    EncodeOptions options = any_options(size);
    options.threshold = std::ldexp(1.0, any_under(12, -3));
    const Encoded encoded = rig.encode(residual, options);
    residual = encoded.residual;
    messages.push_back(encoded.message);
  }
  RC_ASSERT(rig.decode(residual, messages) == values);
}

RC_GTEST_PROP(Nd4jProperties, ADamagedMessageIsValidOrLeavesTheTarget, (unsigned seed)) {
  const int size = any_under(80);
  const Reals start = sample(DType::float32, size, 1, seed);
  Message message = reference_encode(DType::float32, start, {}, any_options(size)).message;
  message[any_under(message.size())] ^= static_cast<std::int32_t>(1U << any_under(32));
  if (any_under(8) == 0) message.resize(any_under(message.size() + 3));
  const Guarded target(Device::cpu(), DType::float32, start);
  Reals expected = start;
  try {
    Codec(Device::cpu(), size)
        .decode_checked(std::vector<ConstView>{view_of(message)}, target.view(), {}, nullptr);
    expected = reference_decode(DType::float32, start, {message});
  } catch (const Error& error) {
    RC_ASSERT(error.code() == ErrorCode::bad_message || error.code() == ErrorCode::mismatch);
  }
  RC_ASSERT(exact(target.read(nullptr)) == exact(expected));
}

}  // namespace
}  // namespace gradwire::nd4j::test
