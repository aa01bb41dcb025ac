// The input is a message file. It is read as it is, and again with its last four bytes set to the checksum of
// the others, so that changes get past that.

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "cli/message/file.hpp"
#include "fuzz/fuzz.hpp"

namespace gradwire::fuzz {
namespace {

/// A header alone can stand for gigabytes of zeros.
constexpr std::int64_t max_decoded_elements = 1 << 20;

std::optional<cli::Message> read(Bytes content) {
  std::optional<cli::Message> message;
  if (accepts([&] { message = cli::read_message(file_with(content)); })) {
    require(cli::file_bytes(*message) == std::ssize(content), "the message accounts for the whole file");
    if (message->elements() <= max_decoded_elements) static_cast<void>(message->decode(1));
  }
  return message;
}

}  // namespace

void try_input(Bytes input) {
  const std::optional<cli::Message> message = read(input);
  std::uint32_t checksum = 0;
  if (input.size() < sizeof checksum) return;
  std::vector<std::uint8_t> mended(input.begin(), input.end());
  const std::size_t covered = input.size() - sizeof checksum;
  checksum = static_cast<std::uint32_t>(crc32_z(0, mended.data(), covered));
  std::memcpy(&mended[covered], &checksum, sizeof checksum);
  if (std::ranges::equal(mended, input)) return;
  require(!message || !message->is_native(), "a wrong checksum is refused");
  read(mended);
}

}  // namespace gradwire::fuzz
