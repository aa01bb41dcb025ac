#include <climits>
#include <cmath>
#include <cstring>
#include <random>

#include "encode/nd4j/rig.hpp"

namespace gradwire::nd4j::test {
namespace {

constexpr int size = 20;
constexpr std::int32_t one = 0x3F800000;

using Nd4jBadInput = DeviceTest;

auto refused(const std::string& text) { return fails_with(ErrorCode::invalid_argument, text); }

struct Damage {
  Message message;
  std::string cause;
  bool decode_sees_it = true;
  ErrorCode code = ErrorCode::bad_message;
};

std::vector<Damage> damages() {
  return {{{}, "truncated"},
          {{0, size, one}, "truncated"},
          {{2, size, one, 0, 1}, "truncated"},
          {{size, size, one, 1, 0}, "truncated"},
          {{0, 0, 0, 0}, "threshold"},
          {{1, size, one | INT_MIN, 0, 1}, "threshold"},
          {{1, size, 0x7F800000, 0, 1}, "threshold"},
          {{size, size, 0x7FC00000, 1, 1, 0}, "threshold"},
          {{1, size, one, 2, 1}, "format"},
          {{1, size, one, -1, 1}, "format"},
          {{1, size + 1, one, 0, 1}, "length", true, ErrorCode::mismatch},
          {{1, -size, one, 0, 1}, "length"},
          {{-1, size, one, 0, 1}, "count"},
          {{INT_MAX, size, one, 0, 1}, "count"},
          {{3, size, one, 1, 1, 0}, "count"},
          {{1, size, one, 0, 0}, "out of range"},
          {{1, size, one, 0, size + 1}, "out of range"},
          {{1, size, one, 0, -size - 1}, "out of range"},
          {{1, size, one, 0, INT_MIN}, "out of range"},
          {{1, size, one, 0, 1, 2}, "too long", false},
          {{2, size, one, 0, 4, 4}, "repeated index", false},
          {{3, size, one, 0, 4, 9, -4}, "repeated index", false},
          {{size, size, one, 1, 0, 1 << 4}, "tail bits", false},
          {{size, size, one, 1, 0, INT_MIN}, "tail bits", false}};
}

TEST_P(Nd4jBadInput, ACheckedDecodeNamesTheDamageAndLeavesTheTarget) {
  Codec codec(device(), size);
  const Guarded target(device(), DType::float32, Reals(size, 3));
  const Guarded good(device(), {1, size, one, 0, 7});
  for (const Damage& damage : damages()) {
    const Guarded bad(device(), damage.message);
    const ConstView messages[] = {good.view(), bad.view()};
    const auto decode = [&] { codec.decode_checked(messages, target.view(), {}, stream()); };
    EXPECT_THAT(decode, fails_with(damage.code, damage.cause));
    EXPECT_THAT(decode, fails_with(damage.code, "message 1"));
  }
  const ConstView lists[] = {good.view()};
  EXPECT_THAT([&] { codec.decode_checked(lists, target.view(), {.format = Format::bitmap}, stream()); },
              fails_with(ErrorCode::bad_message, "unexpected format"));
  EXPECT_EQ(target.read(stream()), Reals(size, 3));
}

TEST_P(Nd4jBadInput, APlainDecodeLeavesOutWhatIsWrongAndReportsItOnce) {
  Codec codec(device(), size);
  const Guarded list(device(), {1, size, one, 0, 1});
  const Guarded bitmap(device(), {size, size, one, 1, 2, 0});
  const auto decode = [&](const std::vector<ConstView>& messages, const std::string& cause,
                          DecodeOptions options) {
    const Guarded target(device(), DType::float32, Reals(size));
    EXPECT_THAT(
        [&] {
          codec.decode(messages, target.view(), options, stream());
          synchronize(device(), stream());
          codec.check();
        },
        fails_with(ErrorCode::bad_message, cause));
    EXPECT_NO_THROW(codec.check());
    return target.read(stream());
  };
  Reals expected(size);
  expected[0] = 1;
  expected[1] = 2;
  for (const Damage& damage : damages()) {
    if (!damage.decode_sees_it) continue;
    const Guarded bad(device(), damage.message);
    EXPECT_EQ(decode({bitmap.view(), bad.view(), bitmap.view(), list.view()}, damage.cause, {}), expected);
    EXPECT_EQ(decode({list.view(), bad.view(), bitmap.view(), bitmap.view()}, "message 1", {}), expected);
  }
  expected[0] = 0;
  EXPECT_EQ(decode({list.view(), bitmap.view(), bitmap.view()}, "format", {.format = Format::bitmap}),
            expected);
}

TEST_P(Nd4jBadInput, RandomWordsStayInsideTheTarget) {
  std::mt19937 random(1);
  for (Rig& rig : Rig::all(device(), stream(), 4200)) {
    for (const int length : {1, 16, 33, 4096, 4101}) {
      const Guarded target(device(), DType::float16, Reals(length), length % 2);
      for (const int format : {0, 1}) {
        Message words = {length, length, one, format};
        for (int at = 0; at < length; ++at)
          words.push_back(static_cast<std::int32_t>(random()) >> (random() % 32));
        const Guarded message(device(), words);
        try {
          rig.codec.decode(std::vector<ConstView>{message.view()}, target.view(), {}, stream());
          synchronize(device(), stream());
          rig.codec.check();
        } catch (const Error& error) {
          EXPECT_EQ(format, 0) << error.what();
        }
      }
      // Reading checks the guards.
      EXPECT_THAT(target.read(stream()), testing::Each(testing::Le(length + 1)));
    }
  }
}

TEST_P(Nd4jBadInput, WrongArgumentsAreRefusedAndChangeNothing) {
  Codec codec(device(), size);
  const Guarded guarded(device(), DType::float32, Reals(size, 3));
  const View values = guarded.view();
  const Buffer room(device(), DType::int32, size + header_words);
  const Buffer doubles(device(), DType::float64, size + 1);
  const auto with = [&](EncodeOptions options) {
    return [&, options] { codec.encode(values, std::nullopt, room.view(), options, stream()); };
  };
  for (const double threshold : {0.0, -1.0, double{NAN}, double{INFINITY}, 1e-50, 1e39}) {
    EXPECT_THAT(with({.threshold = threshold}), refused("the threshold must be"));
  }
  for (const double fraction : {-0.1, 1.0, double{NAN}}) {
    EXPECT_THAT(with({.relative = fraction}), refused("relative threshold"));
  }
  EXPECT_THAT(with({.limit = -1}), refused("limit"));
  EXPECT_THAT(with({.format = Format::bitmap, .limit = 5}), refused("no limit"));

  const auto on = [&](View vector, std::optional<ConstView> gradient, View message) {
    return [=, &codec, this] { codec.encode(vector, gradient, message, {}, stream()); };
  };
  EXPECT_THAT(on(values, {}, room.view().slice(0, size)), refused("room for 20 words, and may need 24"));
  EXPECT_THAT(on(values, {}, room.view().as_bytes()), refused("view of int32"));
  EXPECT_THAT(on(doubles.view(), {}, room.view()), refused("this codec takes 20"));
  EXPECT_THAT(on(room.view().slice(0, 2), {}, room.view()), refused("is int32"));
  EXPECT_THAT(on(values, doubles.view(), room.view()), refused("21 elements"));
  EXPECT_THAT(on(values, doubles.view().slice(0, size), room.view()), refused("float64 gradient"));
  EXPECT_THAT(on(values, values, room.view()), refused("overlap"));
  EXPECT_THAT(on({nullptr, size, DType::float32, device()}, {}, room.view()), refused("null"));
  EXPECT_THAT(on({values.data, size, DType::float32, Device::cuda(7)}, {}, room.view()), refused("cuda:7"));
  EXPECT_THAT(on({values.as_bytes().slice(2, 4).data, 1, DType::float32, device()}, {}, room.view()),
              refused("aligned"));
  EXPECT_THAT([&] { codec.decode({}, values, {.scale = NAN}, stream()); }, refused("scale"));
  EXPECT_EQ(guarded.read(stream()), Reals(size, 3));
}

TEST_P(Nd4jBadInput, ALengthPast31BitsIsRefusedNotWrapped) {
  constexpr std::int64_t length = (std::int64_t{1} << 31) + 5;
  EXPECT_THAT([] { Codec(device(), length); }, refused("2^31 - 1"));
  EXPECT_THAT([] { return max_message_words(Format::bitmap, length); }, refused("2^31 - 1"));
  EXPECT_EQ(max_message_words(Format::threshold, max_elements), max_elements + 4);
  const Buffer five(device(), DType::float32, 5);
  Codec codec(device(), 5);
  EXPECT_THAT([&] { codec.count({five.view().data, length, DType::float32, device()}, {}, {}, stream()); },
              refused("2^31 - 1"));
}

GRADWIRE_ON_ALL_DEVICES(Nd4jBadInput);

TEST(Nd4jInspect, DescribesAMessageAtAnyAddress) {
  const Message bitmap = {5, 5, 0x3F000000, 1, 0x000A0003};
  std::vector<std::uint8_t> bytes(21);
  std::memcpy(&bytes[1], bitmap.data(), 20);
  EXPECT_THAT(inspect_message(view_of(bytes).slice(1, 20)),
              testing::FieldsAre(Format::bitmap, 5, 0.5F, 3, 1, 1, 5));
  EXPECT_THAT([&] { return inspect_message(view_of(bytes)); },
              fails_with(ErrorCode::bad_message, "not whole words"));
  const Message list = {3, INT_MAX, one, 0, -INT_MAX, 1, -2};
  EXPECT_THAT(inspect_message(view_of(list)),
              testing::FieldsAre(Format::threshold, INT_MAX, 1.0F, 3, 2, 0, 7));
  const Message spare_word = {16, 16, one, 1, 0, 1};
  EXPECT_THAT([&] { return inspect_message(view_of(spare_word)); },
              fails_with(ErrorCode::bad_message, "tail bits"));
}

}  // namespace
}  // namespace gradwire::nd4j::test
