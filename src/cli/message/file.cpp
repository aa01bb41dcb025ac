#include "cli/message/file.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "gradwire/error.hpp"

namespace gradwire::cli {
namespace {

static_assert(std::endian::native == std::endian::little, "message files are little-endian");

/// As an int32 this is negative, which the first word of an ND4J message never is.
constexpr std::string_view magic = "GWF\x89";
constexpr std::uint32_t file_version = 1;
constexpr std::uint64_t max_dimensions = 64;

/// Starts a native file. The shape, the message and a Checksum follow.
struct Header {
  std::array<char, 4> magic;
  std::uint32_t version;
  double bits;
  std::uint64_t dimensions;
};
static_assert(sizeof(Header) == 24);

using Checksum = std::uint32_t;
using Bytes = std::span<const std::byte>;

[[noreturn]] void reject(const std::string& why) { throw Error(ErrorCode::bad_message, why); }

template <class T>
Bytes bytes_of(const T& object) {
  return std::as_bytes(std::span(&object, 1));
}

Checksum checksum_of(std::initializer_list<Bytes> parts) {
  uLong sum = 0;
  for (const Bytes part : parts) {
    // Given null, zlib would start again.
    if (!part.empty()) sum = crc32_z(sum, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  return static_cast<Checksum>(sum);
}

std::int64_t message_offset(std::size_t dimensions) {
  return static_cast<std::int64_t>(sizeof(Header) + (dimensions * sizeof(std::int64_t)));
}

template <class T>
void read_into(const InputFile& file, std::int64_t offset, std::span<T> target) {
  if (std::cmp_greater(offset + target.size_bytes(), file.bytes()))
    reject("it is truncated inside its header");
  file.read(offset, std::as_writable_bytes(target));
}

template <class T>
T read_object(const InputFile& file, std::int64_t offset) {
  T object{};
  read_into(file, offset, std::span(&object, 1));
  return object;
}

template <class T>
Buffer read_buffer(const InputFile& file, std::int64_t offset, std::int64_t count) {
  Buffer buffer(Device::cpu(), dtype_of<T>(), count);
  read_into(file, offset, std::span(buffer.view().as<T>(), static_cast<std::size_t>(count)));
  return buffer;
}

Message read_native(const InputFile& file) {
  const auto header = read_object<Header>(file, 0);
  if (header.version != file_version) {
    reject(fmt::format("its version is {}, and this program reads version {}", header.version, file_version));
  }
  if (!(header.bits >= min_bits && header.bits <= max_fixed_step_bits)) {
    reject(fmt::format("it is damaged: its budget is {} bits", header.bits));
  }
  if (header.dimensions > max_dimensions) {
    reject(fmt::format("it is damaged: its shape has {} dimensions", header.dimensions));
  }
  Shape shape(header.dimensions);
  read_into(file, sizeof header, std::span(shape));

  const std::int64_t start = message_offset(shape.size());
  const std::int64_t size = message_bytes(tensors_for(shape), header.bits);
  const std::int64_t wanted = start + size + std::int64_t{sizeof(Checksum)};
  if (file.bytes() != wanted) {
    reject(fmt::format("it is {} or damaged: its header calls for {} bytes, and it has {}",
                       file.bytes() < wanted ? "truncated" : "too long", wanted, file.bytes()));
  }

  Buffer body = read_buffer<std::byte>(file, start, size);
  const Bytes bytes(body.view().as<std::byte>(), body.view().bytes());
  if (checksum_of({bytes_of(header), std::as_bytes(std::span(shape)), bytes}) !=
      read_object<Checksum>(file, start + size)) {
    reject("it is damaged: its checksum does not match");
  }
  return Message::of_native(std::move(body), std::move(shape), header.bits);
}

Message read_nd4j(const InputFile& file) {
  constexpr std::int64_t word = sizeof(std::int32_t);
  try {
    // The last word of the header tells most other files apart, before they are read.
    const auto format = read_object<std::uint32_t>(file, (nd4j::header_words - 1) * word);
    if (format > static_cast<std::uint32_t>(nd4j::Format::bitmap)) {
      reject(fmt::format("its format word is {}, not 0 or 1", format));
    }
    if (file.bytes() % word != 0) {
      reject(fmt::format("it is truncated or too long: {} bytes are not whole 32-bit words", file.bytes()));
    }
    return Message::of_nd4j(read_buffer<std::int32_t>(file, 0, file.bytes() / word));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::bad_message) throw;
    reject(fmt::format("it is not a native file, nor a valid ND4J message: {}", error.what()));
  }
}

Message read_any(const InputFile& file) {
  if (file.bytes() == 0) reject("the file is empty");
  constexpr std::string_view npy_magic = "\x93NUMPY";
  std::string start(static_cast<std::size_t>(std::min(file.bytes(), std::ssize(npy_magic))), '\0');
  read_into(file, 0, std::span(start));
  if (start == npy_magic) reject("it is a .npy array, not a message");
  return start.starts_with(magic) ? read_native(file) : read_nd4j(file);
}

}  // namespace

Message read_message(const std::filesystem::path& path) {
  const InputFile file(path);
  try {
    return read_any(file);
  } catch (const Error& error) {
    // Within one file, a message that does not fit the header is damage like any other.
    if (error.code() != ErrorCode::bad_message && error.code() != ErrorCode::mismatch) throw;
    reject(fmt::format("cannot read '{}': {}", path.string(), error.what()));
  }
}

std::int64_t file_bytes(const Message& message) {
  const std::int64_t body = std::ssize(message.bytes());
  if (!message.is_native()) return body;
  return message_offset(message.shape().size()) + body + std::int64_t{sizeof(Checksum)};
}

void write_message(const Message& message, StagedFile& file) {
  if (!message.is_native()) {
    file.append(message.bytes());
    return;
  }
  Header header{.version = file_version, .bits = message.bits(), .dimensions = message.shape().size()};
  std::ranges::copy(magic, header.magic.begin());
  const auto parts = {bytes_of(header), std::as_bytes(std::span(message.shape())), message.bytes()};
  for (const Bytes part : parts) file.append(part);
  file.append(bytes_of(checksum_of(parts)));
}

}  // namespace gradwire::cli
