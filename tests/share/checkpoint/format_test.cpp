#include "share/checkpoint/format.hpp"

#include <cstring>

#include "share/checkpoint/crc32.hpp"
#include "share/checkpoint/rig.hpp"

namespace gradwire::test {
namespace {

constexpr std::int64_t sample_elements = 5;
constexpr std::size_t header_bytes = 72;

/// Written from docs/formats.md with Python's struct and zlib, not by the library.
Bytes sample() { return contents_of(file_of(GRADWIRE_CHECKPOINT_SAMPLE, 1)); }

void verify(const Bytes& file) {
  const auto read = [&](std::int64_t offset, std::span<std::byte> target) {
    ASSERT_LE(offset + target.size(), file.size());
    std::copy_n(file.begin() + offset, target.size(), target.begin());
  };
  static_cast<void>(checkpoint::verify_file({"the sample", std::ssize(file), read}));
}

/// The sample with one field changed, and the checksums of its index and header made right again.
template <class T>
Bytes sample_with(std::size_t offset, T value) {
  Bytes file = sample();
  const auto put = [&](std::size_t at, auto number) { std::memcpy(&file[at], &number, sizeof number); };
  std::int64_t index_bytes = 0;
  std::memcpy(&index_bytes, &file[40], sizeof index_bytes);
  put(offset, value);
  put(64, checkpoint::crc32(0, std::span(file).subspan(header_bytes, index_bytes)));
  put(68, checkpoint::crc32(0, std::span(file).first(68)));
  return file;
}

TEST(CheckpointFormat, TheChecksumIsCrc32WhereverTheDataIsCut) {
  EXPECT_EQ(checkpoint::crc32(0, bytes_of("123456789")), 0xCBF43926U);
  const Bytes text = bytes_of("The quick brown fox jumps over the lazy dog");
  for (std::size_t cut = 0; cut <= text.size(); ++cut) {
    const std::uint32_t head = checkpoint::crc32(0, std::span(text).first(cut));
    EXPECT_EQ(checkpoint::crc32(head, std::span(text).subspan(cut)), 0x414FA339U);
  }
}

TEST(CheckpointFormat, Version1IsStillRead) {
  on_threads(2, [](const std::shared_ptr<Transport>& transport, Stream /*stream*/) {
    EXPECT_EQ(version_in(*transport, GRADWIRE_CHECKPOINT_SAMPLE, 3, sample_elements), 3);
  });
}

TEST(CheckpointFormat, Version1IsWrittenWhateverTheOrderOfTheTensors) {
  KnownState state(Device::cpu(), 3, 1, sample_elements);
  for (int turn = 0; turn < 3; ++turn) {
    std::ranges::rotate(state.snapshot.tensors, state.snapshot.tensors.begin() + 1);
    Bytes file;
    checkpoint::write_file({12, 0x0123456789ABCDEFU, 2}, 1, state.snapshot, state.attachment,
                           [&](auto data) { file.insert(file.end(), data.begin(), data.end()); });
    EXPECT_EQ(file, sample());
    EXPECT_EQ(checkpoint::file_bytes(state.snapshot, state.attachment.size()), std::ssize(file));
  }
}

TEST(CheckpointFormat, EveryFlippedBitAndEveryOtherLengthIsRefused) {
  const Bytes good = sample();
  verify(good);
  for (std::size_t bit = 0; bit < good.size() * 8; ++bit) {
    Bytes file = good;
    file[bit / 8] ^= std::byte{1} << (bit % 8);
    EXPECT_THAT([&] { verify(file); }, fails_with(ErrorCode::bad_message, "the sample")) << bit;
  }
  for (std::size_t size = 0; size < good.size() + 9; ++size) {
    Bytes file = good;
    file.resize(size);
    if (size == good.size()) continue;
    EXPECT_THAT([&] { verify(file); }, fails_with(ErrorCode::bad_message, " bytes")) << size;
  }
}

TEST(CheckpointFormat, WrongFieldsUnderRightChecksumsAreRefused) {
  constexpr std::int64_t huge = std::int64_t{1} << 59;
  constexpr std::size_t tensor_count = header_bytes + (8 + 6) + (8 + 9) + (8 + 8);
  constexpr std::size_t first_name = tensor_count + 8 + 8;
  const std::vector<std::pair<Bytes, std::string>> cases{
      {sample_with(8, 2), "format version 2, but this build reads version 1"},
      {sample_with(12, 7), "out of range"},
      {sample_with(32, 2), "out of range"},
      {sample_with(32, -1), "out of range"},
      {sample_with(40, huge), "bytes, not"},
      {sample_with(48, -huge), "out of range"},
      {sample_with(48, 15 * huge), "out of range"},
      {sample_with(56, huge), "out of range"},
      {sample_with(header_bytes, huge), "ends too soon"},
      {sample_with(tensor_count, huge), "ends too soon"},
      {sample_with(tensor_count, 2), "goes on after"},
      {sample_with(first_name, 'x'), "out of order"},
      {sample_with(first_name + 1, -huge), "more than 2^40"},
      {sample_with(first_name + 1, 8), "disagree"},
      {sample_with(first_name + 9, 8 * huge), "ends too soon"},
      {sample_with(24, 0), "checksum of its body"}};
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { verify(bad.first); }, fails_with(ErrorCode::bad_message, bad.second));
  }
}

}  // namespace
}  // namespace gradwire::test
