#include "share/checkpoint/format.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/fail.hpp"
#include "encode/tensors.hpp"
#include "share/checkpoint/crc32.hpp"
#include "share/checkpoint/flat_state.hpp"
#include "share/checkpoint/index.hpp"

namespace gradwire::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr std::array<char, 8> signature{'\x89', 'G', 'W', 'C', 'K', 'P', 'T', '\n'};
constexpr std::uint32_t has_residuals = 1;
constexpr std::uint32_t has_dropped = 2;
constexpr std::int64_t checksum_bytes = 4;

struct Header {
  std::array<char, 8> magic = signature;
  std::uint32_t version = format_version;
  std::uint32_t flags = 0;
  std::uint64_t generation = 0;
  std::uint64_t random = 0;
  std::int32_t rank = 0;
  std::int32_t ranks = 0;
  std::int64_t index_bytes = 0;
  std::int64_t attachment_bytes = 0;
  std::int64_t elements = 0;
  std::uint32_t index_checksum = 0;
  std::uint32_t checksum = 0;
};
static_assert(sizeof(Header) == 72 && std::has_unique_object_representations_v<Header>);

bool is_known(std::uint32_t version) { return version >= 1 && version <= format_version; }

std::uint32_t checksum_of(const Header& header) {
  return crc32(0, std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum)));
}

Outline outline_of(const Header& header) {
  const auto vector_bytes = [&](std::uint32_t flag) {
    return (header.flags & flag) != 0 ? header.elements * std::int64_t{sizeof(float)} : 0;
  };
  Outline outline{.save = {header.generation, header.random, header.ranks},
                  .rank = header.rank,
                  .version = header.version};
  outline.index = {sizeof header, header.index_bytes};
  outline.attachment = {outline.index.end(), header.attachment_bytes};
  outline.residuals = {outline.attachment.end(), vector_bytes(has_residuals)};
  outline.dropped = {outline.residuals.end(), vector_bytes(has_dropped)};
  return outline;
}

template <class... Parts>
[[noreturn]] void damaged(const Source& source, const Parts&... why) {
  fail(ErrorCode::bad_message, source.name, " is damaged: ", why...);
}

/// Returns a header whose sections fill the source exactly.
Header read_header(const Source& source) {
  Header header;
  if (source.bytes < std::int64_t{sizeof header}) damaged(source, "it has only ", source.bytes, " bytes");
  source.read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (header.magic != signature) damaged(source, "it does not begin as a checkpoint does");
  if (!is_known(header.version)) {
    fail(ErrorCode::bad_message, source.name, " has format version ", header.version,
         ", but this build reads versions 1 to ", format_version);
  }
  if (header.checksum != checksum_of(header)) damaged(source, "the checksum of its header is wrong");

  const auto within = [](std::int64_t value, std::int64_t most) { return value >= 0 && value <= most; };
  constexpr std::int64_t longest = std::int64_t{1} << 60;  // So that the sum cannot overflow.
  const std::uint32_t allowed = header.elements > 0 ? has_residuals | has_dropped : 0;
  if (header.flags > allowed || header.rank < 0 || header.rank >= header.ranks ||
      !within(header.index_bytes, longest) || !within(header.attachment_bytes, longest) ||
      !within(header.elements, max_total_elements)) {
    damaged(source, "a field of its header is out of range");
  }
  const std::int64_t expected = outline_of(header).dropped.end() + checksum_bytes;
  if (source.bytes != expected) damaged(source, "it has ", source.bytes, " bytes, not ", expected);
  return header;
}

Snapshot read_index(const Source& source, const Header& header) {
  std::vector<std::byte> index(header.index_bytes);
  source.read(sizeof header, index);
  if (crc32(0, index) != header.index_checksum) damaged(source, "the checksum of its index is wrong");
  Snapshot snapshot = parse_index(index, header.version, source.name);
  if (total_elements(snapshot) != header.elements) damaged(source, "its header and its index disagree");
  return snapshot;
}

}  // namespace

void stream_section(Section section, const Read& read, const Sink& sink) {
  std::vector<std::byte> buffer(std::min(section.bytes, piece_bytes));
  for (std::int64_t offset = section.offset; offset < section.end(); offset += piece_bytes) {
    const auto piece = std::span(buffer).first(std::min(section.end() - offset, piece_bytes));
    read(offset, piece);
    sink(piece);
  }
}

std::int64_t file_bytes(const Snapshot& snapshot, std::size_t attachment_bytes) {
  std::size_t bytes = sizeof(Header) + index_of(snapshot).size() + attachment_bytes + checksum_bytes;
  for (const TensorSnapshot& tensor : snapshot.tensors)
    bytes += tensor.residual.bytes() + tensor.dropped.bytes();
  return static_cast<std::int64_t>(bytes);
}

void write_file(const SaveId& save, int rank, const Snapshot& snapshot, std::span<const std::byte> attachment,
                const Sink& sink) {
  const FlatState residuals(snapshot, &TensorSnapshot::residual);
  const FlatState dropped(snapshot, &TensorSnapshot::dropped);
  const std::vector<std::byte> index = index_of(snapshot);
  Header header{
      .version = version_for(snapshot),
      .flags = (residuals.bytes() > 0 ? has_residuals : 0) | (dropped.bytes() > 0 ? has_dropped : 0),
      .generation = save.generation,
      .random = save.random,
      .rank = rank,
      .ranks = save.ranks,
      .index_bytes = std::ssize(index),
      .attachment_bytes = std::ssize(attachment),
      .elements = total_elements(snapshot),
      .index_checksum = crc32(0, index)};
  header.checksum = checksum_of(header);
  sink(std::as_bytes(std::span(&header, 1)));
  sink(index);

  // Going on from the header's checksum ties the body to this header.
  std::uint32_t checksum = header.checksum;
  const auto put = [&](std::span<const std::byte> data) {
    checksum = crc32(checksum, data);
    sink(data);
  };
  put(attachment);
  for (const FlatState* state : {&residuals, &dropped}) {
    const auto read = [&](std::int64_t offset, std::span<std::byte> piece) { state->read(offset, piece); };
    stream_section({0, state->bytes()}, read, put);
  }
  sink(std::as_bytes(std::span(&checksum, 1)));
}

Snapshot read_index(const Source& source) { return read_index(source, read_header(source)); }

bool has_other_version(const Source& source) {
  Header header;
  if (source.bytes < std::int64_t{sizeof header}) return false;
  source.read(0, std::as_writable_bytes(std::span(&header, 1)));
  return header.magic == signature && !is_known(header.version);
}

Verified verify_file(const Source& source) {
  const Header header = read_header(source);
  const Outline outline = outline_of(header);

  Snapshot snapshot = read_index(source, header);

  std::uint32_t checksum = header.checksum;
  stream_section({outline.index.end(), outline.dropped.end() - outline.index.end()}, source.read,
                 [&](std::span<const std::byte> piece) { checksum = crc32(checksum, piece); });
  std::uint32_t stored = 0;
  source.read(outline.dropped.end(), std::as_writable_bytes(std::span(&stored, 1)));
  if (checksum != stored) damaged(source, "the checksum of its body is wrong");
  return {outline, std::move(snapshot)};
}

}  // namespace gradwire::checkpoint
