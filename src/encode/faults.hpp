#pragma once

// What a decoder finds wrong with its messages, and how that reaches the host without a wait.

#include <optional>
#include <string>

#include "encode/format.hpp"

namespace gradwire::native {

enum class HeaderFault : Word { none, foreign, version, layout, step_number, shaping };

struct HeaderCheck {
  HeaderFault fault = HeaderFault::none;
  std::uint64_t expected = 0;
  std::uint64_t found = 0;
};

/// `first` is the header of the first message, whose step number the others must have.
GRADWIRE_HD HeaderCheck check_header(const MessageHeader& header, const MessageHeader& first,
                                     std::uint64_t layout_hash) {
  if (header.magic != magic) return {HeaderFault::foreign, magic, header.magic};
  if (header.version != format_version) return {HeaderFault::version, format_version, header.version};
  if (header.layout_hash != layout_hash) return {HeaderFault::layout, layout_hash, header.layout_hash};
  if (header.step_number != first.step_number) {
    return {HeaderFault::step_number, first.step_number, header.step_number};
  }
  return {};
}

/// Lies in host memory that the device can write. Messages are counted from 1 here, so that 0 means none.
struct Faults {
  HeaderCheck header;  ///< Valid once bad_header is set.
  Word bad_header = 0;
  Word damaged_tile = 0;
};

/// In place of a rank, for a message that is not one of several.
inline constexpr int lone_message = -1;

[[nodiscard]] std::string name_message(int rank);
/// `first_rank` sent the message whose step number the others must have.
[[noreturn]] void raise_header_fault(const HeaderCheck& check, int rank, int first_rank = 0);

struct TakenFault {
  int message = 0;                    ///< Counted from 0.
  std::optional<HeaderCheck> header;  ///< Without it, a tile is damaged.
};

/// Clears the record, and returns what it held. A bad header goes before a damaged tile.
[[nodiscard]] std::optional<TakenFault> take_fault(Faults& faults);

/// Throws what take_fault finds.
void raise_faults(Faults& faults);

}  // namespace gradwire::native
