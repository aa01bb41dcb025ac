#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "share/checkpoint/snapshot.hpp"

// One rank's checkpoint as bytes, wherever they are kept. docs/formats.md describes them.
namespace gradwire::checkpoint {

/// The newest. All earlier ones are read.
inline constexpr std::uint32_t format_version = 2;

/// What the files of one save have in common.
struct SaveId {
  std::uint64_t generation = 0;
  std::uint64_t random = 0;
  std::int32_t ranks = 0;

  friend auto operator<=>(const SaveId&, const SaveId&) = default;
};

struct Section {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;

  [[nodiscard]] std::int64_t end() const { return offset + bytes; }
};

/// Whose file it is, and where its parts lie. A vector that the rank did not keep has no bytes.
struct Outline {
  SaveId save;
  int rank = 0;
  std::uint32_t version = 0;
  Section index;
  Section attachment;
  Section residuals;
  Section dropped;
};

/// Takes the next bytes.
using Sink = std::function<void(std::span<const std::byte>)>;

/// Fills the span from an offset.
using Read = std::function<void(std::int64_t, std::span<std::byte>)>;

struct Source {
  std::string name;  ///< For errors.
  std::int64_t bytes = 0;
  Read read;  ///< Is never asked to go past `bytes`.
};

/// Passes a section on, a bounded piece at a time.
void stream_section(Section section, const Read& read, const Sink& sink);

/// How many bytes write_file gives its sink.
[[nodiscard]] std::int64_t file_bytes(const Snapshot& snapshot, std::size_t attachment_bytes);

void write_file(const SaveId& save, int rank, const Snapshot& snapshot, std::span<const std::byte> attachment,
                const Sink& sink);

struct Verified {
  Outline outline;
  Snapshot index;  ///< As parse_index gives it.
};

/// Reads the header and the index alone. Throws ErrorCode::bad_message if they are wrong.
[[nodiscard]] Snapshot read_index(const Source& source);

/// Whether the source is a checkpoint in a format that this build does not know.
[[nodiscard]] bool has_other_version(const Source& source);

/// Reads all of the source. Throws ErrorCode::bad_message if anything in it is wrong.
[[nodiscard]] Verified verify_file(const Source& source);

}  // namespace gradwire::checkpoint
