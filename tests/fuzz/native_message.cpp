// The input is a NativePrefix, then one or two native messages. If the rest is not that long,
// inspection gets it as it is, and then everything gets it cut or padded to length.

#include <algorithm>
#include <cstring>
#include <vector>

#include "fuzz/fuzz.hpp"
#include "fuzz/native_prefix.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/codec.hpp"

namespace gradwire::fuzz {
namespace {

using Results = std::vector<std::vector<std::uint8_t>>;

/// Each tensor's bytes, in an allocation of its own. They are kept even if the decoder reports a fault.
bool decode(const std::vector<TensorSpec>& tensors, double bits, Simd simd, ConstView messages,
            Results& results) {
  std::vector<View> views;
  for (const TensorSpec& tensor : tensors) {
    results.emplace_back(tensor.elements * size_of(tensor.dtype));
    views.push_back({results.back().data(), tensor.elements, tensor.dtype, Device::cpu()});
  }
  Codec codec(Device::cpu(), tensors, {.bits = bits, .step_size = 1, .threads = 1, .simd = simd});
  return accepts([&] { codec.decode(messages, views, 0.5F, nullptr); });
}

}  // namespace

void try_input(Bytes input) {
  NativePrefix prefix{};
  if (input.size() < sizeof prefix) return;
  std::memcpy(&prefix, input.data(), sizeof prefix);
  input = input.subspan(sizeof prefix);
  const auto dtype = static_cast<DType>(prefix.result_type % 3);
  const std::vector<TensorSpec> tensors = prefix.tensors(dtype);
  const double bits = prefix.bits();
  const auto passes = [&](ConstView message) {
    return accepts([&] { static_cast<void>(inspect_message(message, tensors, bits)); });
  };

  const std::int64_t size = message_bytes(tensors, bits);
  if (std::ssize(input) != size) {
    require(!passes(Buffer::copy_of(view_of(input), Device::cpu()).view()), "a wrong length is refused");
  }
  const std::int64_t count = std::ssize(input) >= 2 * size ? 2 : 1;
  const Buffer messages = Buffer::zeros(Device::cpu(), DType::uint8, count * size);
  std::copy_n(input.begin(), std::min(std::ssize(input), messages.size()),
              messages.view().as<std::uint8_t>());
  const bool sound =
      passes(messages.view().slice(0, size)) && (count == 1 || passes(messages.view().slice(size, size)));

  Results plain;
  Results simd;
  const bool plain_decodes = decode(tensors, bits, Simd::none, messages.view(), plain);
  const bool simd_decodes = decode(tensors, bits, best_simd(), messages.view(), simd);
  if (!sound) return;
  // Two sound messages may still be of different steps.
  require(plain_decodes || count == 2, "a message that passes inspection decodes");
  require(plain_decodes == simd_decodes && plain == simd, "both SIMD levels decode alike");
}

}  // namespace gradwire::fuzz
