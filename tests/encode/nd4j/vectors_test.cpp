#include <algorithm>
#include <bit>
#include <fstream>
#include <sstream>

#include "encode/nd4j/rig.hpp"

namespace gradwire::nd4j::test {
namespace {

using Bits = std::vector<std::uint32_t>;

struct Case {
  std::string name;
  EncodeOptions options;
  std::int64_t count = 0;
  bool sends = false;
  Bits input;
  Bits message;
  Bits residual;
  Bits decoded;
};

/// The numbers after the label of the next line.
Bits read_numbers(std::istream& file) {
  std::string text;
  std::getline(file >> text, text);
  Bits numbers;
  if (text == " again") return numbers;
  std::istringstream line(text);
  for (std::uint32_t number = 0; line >> std::hex >> number;) numbers.push_back(number);
  return numbers;
}

Bits changed(Bits values, const Bits& pairs) {
  for (std::size_t at = 0; at < pairs.size(); at += 2) values.at(pairs[at]) = pairs.at(at + 1);
  return values;
}

std::vector<Case> read_cases() {
  std::ifstream file(GRADWIRE_ND4J_VECTORS);
  std::vector<Case> cases;
  for (std::string text; std::getline(file, text);) {
    if (text.starts_with('#')) continue;
    Case next;
    std::istringstream line(text);
    std::string format;
    std::uint32_t threshold = 0;
    line >> std::hex >> next.name >> format >> threshold >> next.count >> next.sends;
    next.options = {format == "bitmap" ? Format::bitmap : Format::threshold, std::bit_cast<float>(threshold)};
    if (std::int64_t limit = 0; line >> limit) next.options.limit = limit;
    next.input = read_numbers(file);
    if (next.input.empty()) next.input = cases.back().input;
    next.message = read_numbers(file);
    next.residual = changed(next.input, read_numbers(file));
    next.decoded = changed(Bits(next.input.size()), read_numbers(file));
    cases.push_back(std::move(next));
  }
  return cases;
}

/// ND4J holds back a lone hit. This changes such a case to what is sent here, and returns whether it was one.
bool send_lone_hit(Case& one) {
  const auto threshold = static_cast<float>(one.options.threshold);
  const auto is_hit = [&](std::uint32_t bits) { return std::abs(std::bit_cast<float>(bits)) >= threshold; };
  if (one.sends || one.options.limit == 0 || std::ranges::count_if(one.input, is_hit) != 1) return false;
  const auto index = static_cast<int>(std::ranges::find_if(one.input, is_hit) - one.input.begin());
  const auto value = std::bit_cast<float>(one.input[index]);
  const float step = value < 0 ? -threshold : threshold;
  one.count = one.message[0] = 1;
  one.message.push_back(value < 0 ? -(index + 1) : index + 1);
  one.residual[index] = std::bit_cast<std::uint32_t>(value - step);
  one.decoded[index] = std::bit_cast<std::uint32_t>(step);
  return true;
}

class Nd4jVectors : public DeviceTest {
 protected:
  [[nodiscard]] Bits bits_at(ConstView view) const {
    Bits bits(view.size);
    copy(view, {bits.data(), view.size, view.dtype}, stream());
    synchronize(device(), stream());
    return bits;
  }

  void expect_match(Codec& codec, const Case& one) const {
    const std::int64_t size = std::ssize(one.input);
    const Buffer values = Buffer::copy_of({one.input.data(), size, DType::float32}, device());
    const Buffer room(device(), DType::int32, max_message_words(one.options.format, size, one.options.limit));
    codec.encode(values.view(), std::nullopt, room.view(), one.options, stream());
    const Counts counts = codec.counts(stream());
    EXPECT_EQ(counts.entries, one.count);
    EXPECT_EQ(bits_at(room.view().slice(0, counts.words)), one.message);
    EXPECT_EQ(bits_at(values.view()), one.residual);

    const ConstView original{one.message.data(), std::ssize(one.message), DType::int32};
    EXPECT_EQ(inspect_message(original, size).entries, one.count);
    const Buffer message = Buffer::copy_of(original, device());
    const Buffer target = Buffer::zeros(device(), DType::float32, size);
    codec.decode_checked(std::vector<ConstView>{message.view()}, target.view(), {}, stream());
    EXPECT_EQ(bits_at(target.view()), one.decoded);
  }
};

TEST_P(Nd4jVectors, MatchBitForBitExceptThatALoneHitIsSent) {
  std::vector<Case> cases = read_cases();
  ASSERT_EQ(cases.size(), 76);
  std::vector<std::string> departures;
  for (Case& one : cases) {
    if (send_lone_hit(one)) departures.push_back(one.name);
  }
  EXPECT_THAT(departures, testing::ElementsAre("threshold_one_hit"));
  for (Rig& rig : Rig::all(device(), stream(), 4099)) {
    for (const Case& one : cases) {
      SCOPED_TRACE(one.name);
      expect_match(rig.codec, one);
    }
  }
}

GRADWIRE_ON_ALL_DEVICES(Nd4jVectors);

}  // namespace
}  // namespace gradwire::nd4j::test
