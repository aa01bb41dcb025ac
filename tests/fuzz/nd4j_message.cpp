// The input is an ND4J message, of either format.

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "fuzz/fuzz.hpp"
#include "gradwire/nd4j.hpp"

namespace gradwire::fuzz {
namespace {

constexpr std::int64_t max_decoded_elements = 1 << 16;

using Result = std::vector<std::uint8_t>;

/// The message added to zeros, or nothing if the decoder reports a fault.
std::optional<Result> decode(ConstView message, std::int64_t elements, DType dtype, Simd simd, bool checked) {
  Result result(elements * size_of(dtype));
  const View target{result.data(), elements, dtype, Device::cpu()};
  const std::array messages{message};
  nd4j::Codec codec(Device::cpu(), elements, {.threads = 1, .simd = simd});
  if (accepts([&] {
        checked ? codec.decode_checked(messages, target, {}, nullptr)
                : codec.decode(messages, target, {}, nullptr);
      })) {
    return result;
  }
  require(!checked || result == Result(result.size()), "a refused message leaves the target untouched");
  return std::nullopt;
}

}  // namespace

void try_input(Bytes input) {
  std::optional<nd4j::MessageInfo> info;
  accepts([&] { info = nd4j::inspect_message(view_of(input)); });

  std::vector<std::int32_t> words(input.size() / sizeof(std::int32_t));
  if (words.empty()) return;
  std::memcpy(words.data(), input.data(), words.size() * sizeof(std::int32_t));
  const std::int64_t elements =
      std::clamp<std::int64_t>(words.size() > 1 ? words[1] : 0, 0, max_decoded_elements);
  // The threshold's lowest bits, which change nothing else, choose among the four types.
  const auto dtype = static_cast<DType>(words.size() > 2 ? words[2] & 3 : 0);

  const auto plain = decode(view_of(words), elements, dtype, Simd::none, false);
  const auto simd = decode(view_of(words), elements, dtype, best_simd(), false);
  const auto checked = decode(view_of(words), elements, dtype, best_simd(), true);
  if (!info || info->elements != elements) return;
  require(plain.has_value(), "a message that passes inspection decodes");
  require(plain == simd && plain == checked, "all decoders agree");
  if (dtype != DType::float32) return;
  std::vector<float> values(elements);
  std::ranges::copy(*plain, reinterpret_cast<std::uint8_t*>(values.data()));
  require(elements - std::ranges::count(values, 0.0F) == info->entries, "each entry changes one element");
}

}  // namespace gradwire::fuzz
