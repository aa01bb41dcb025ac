// The input is one rank's checkpoint file. It is tried as it is, and with its checksums made right.

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "fuzz/fuzz.hpp"
#include "share/checkpoint/crc32.hpp"
#include "share/checkpoint/format.hpp"

namespace gradwire::fuzz {
namespace {

constexpr std::size_t header_bytes = 72;

void mend_checksums(std::span<std::byte> file) {
  if (file.size() < header_bytes + 4) return;
  std::uint64_t index_bytes = 0;
  std::memcpy(&index_bytes, &file[40], sizeof index_bytes);
  const auto rest = file.subspan(header_bytes, file.size() - header_bytes - 4);
  const auto index = rest.first(std::min(index_bytes, rest.size()));
  const auto put = [&](std::size_t offset, std::uint32_t sum) {
    std::memcpy(&file[offset], &sum, sizeof sum);
  };
  put(64, checkpoint::crc32(0, index));
  const std::uint32_t of_header = checkpoint::crc32(0, file.first(68));
  put(68, of_header);
  put(file.size() - 4, checkpoint::crc32(of_header, rest.subspan(index.size())));
}

/// A Sharer that takes the file must survive a step, whatever its scales and directions are. Its tensors are
/// those of the sample of version 2.
void try_step(std::span<const std::byte> file) {
  Sharer sharer(in_process_transports(1).front(), {{"w", 65 * 64, DType::float32, {65, 64}}, {"b", 7}},
                {.exchange = Exchange::gather, .threads = 1});
  if (!accepts([&] { sharer.restore({&file, 1}); })) return;
  std::vector<float> weight(65 * 64, 1);
  std::vector<float> bias(7, 1);
  sharer.average(std::array{view_of(weight), view_of(bias)});
  const std::vector<std::byte> state = sharer.state();
  const std::span<const std::byte> next = state;
  require(accepts([&] { sharer.restore({&next, 1}); }), "the state after a step is accepted");
}

void try_file(std::span<std::byte> file) {
  const auto read = [&](std::int64_t offset, std::span<std::byte> target) {
    require(offset >= 0 && offset + target.size() <= file.size(), "a read stays inside the file");
    std::copy_n(file.begin() + offset, target.size(), target.begin());
  };
  std::optional<checkpoint::Verified> found;
  if (!accepts([&] { found = checkpoint::verify_file({"the input", std::ssize(file), read}); })) return;

  const checkpoint::Outline& outline = found->outline;
  std::int64_t offset = 0;
  for (TensorSnapshot& tensor : found->index.tensors) {
    const auto view_in = [&](checkpoint::Section section) {
      return section.bytes > 0 ? View{&file[section.offset + offset], tensor.elements} : View{};
    };
    tensor.residual = view_in(outline.residuals);
    tensor.dropped = view_in(outline.dropped);
    offset += tensor.elements * 4;
  }
  std::vector<std::byte> again;
  checkpoint::write_file(outline.save, outline.rank, found->index,
                         file.subspan(outline.attachment.offset, outline.attachment.bytes),
                         [&](auto data) { again.insert(again.end(), data.begin(), data.end()); });
  require(std::ranges::equal(again, file), "what was read is written back to the same bytes");
  if (outline.version >= 2) try_step(file);
}

}  // namespace

void try_input(Bytes input) {
  const auto bytes = std::as_bytes(input);
  std::vector<std::byte> file(bytes.begin(), bytes.end());
  try_file(file);
  mend_checksums(file);
  try_file(file);
}

}  // namespace gradwire::fuzz
