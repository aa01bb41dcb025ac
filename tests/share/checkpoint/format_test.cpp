#include "share/checkpoint/format.hpp"

#include <cstring>

#include "core/hash.hpp"
#include "share/checkpoint/crc32.hpp"
#include "share/checkpoint/rig.hpp"
#include "share/checkpoint/verified.hpp"
#include "share/plan/ownership.hpp"
#include "share/shaping_rig.hpp"
#include "support/gradients.hpp"

namespace gradwire::test {
namespace {

constexpr std::int64_t sample_elements = 5;
constexpr std::size_t header_bytes = 72;

/// Written from docs/formats.md with Python's struct and zlib, not by the library.
Bytes sample() { return contents_of(file_of(GRADWIRE_CHECKPOINT_SAMPLES "/version1", 1)); }

/// A sample with one field changed, and the checksums of its index and header made right again.
template <class T>
Bytes sample_with(std::size_t offset, T value, Bytes file = sample()) {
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
    EXPECT_EQ(version_in(*transport, GRADWIRE_CHECKPOINT_SAMPLES "/version1", 3, sample_elements), 3);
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

/// One rank's state after 20 steps of Gaussian gradients, with budgets and usual factors that were put in
/// from docs/formats.md.
Bytes shaped_sample() { return contents_of(file_of(GRADWIRE_CHECKPOINT_SAMPLES "/version2", 0)); }

Sharer sharer_of_shaped_sample(const std::vector<std::int64_t>& shape = {65, 64}) {
  return {in_process_transports(1).front(),
          {{"w", 65 * 64, DType::float32, shape}, {"b", 7}},
          {.exchange = Exchange::gather}};
}

TEST(CheckpointFormat, Version2IsStillRead) {
  const Bytes stored = shaped_sample();
  Sharer sharer = sharer_of_shaped_sample();
  EXPECT_TRUE(sharer.restore(std::array{std::span(stored)}).exact);
  EXPECT_EQ(sharer.budget().bits, 2);
  EXPECT_THAT(sharer.budget().tensors, testing::ElementsAre(0.5, dense_bits));
  EXPECT_THAT(sharer.usual_factors(), testing::ElementsAre(0.25F, 1.0F));
  EXPECT_EQ(sharer.state(), stored);
}

// Files hold a history for each shard, but not the shards' bounds. A sample with many cuts would be huge, so
// a hash stands for it.
TEST(CheckpointFormat, Version2KeepsItsShardsAndOwners) {
  std::vector<TensorSpec> tensors{{"bias", 768}, {"flat", 1 << 20}};
  for (const std::int64_t rows : {64, 768, 3072, 50'257})
    tensors.push_back(matrix(std::to_string(rows), rows, 768));
  std::uint64_t hash = empty_hash;
  for (const double bits : {0.125, 0.25, 0.375, 1.0, 8.0}) {
    for (const int owners : {3, 32}) {
      for (const auto& ranges : assign_owners(coded_tensors(tensors, bits, true), owners, bits)) {
        for (const OwnedRange& range : ranges)
          hash = hash_in<std::int64_t>(hash, std::array<std::int64_t, 2>{range.elements, range.owner});
      }
    }
  }
  EXPECT_EQ(hash, 0x9CBE4A26CCC12423U);
}

TEST(CheckpointFormat, ShapingStartsFromEachRanksOwnResidualsWithoutIt) {
  on_threads(4, [](const std::shared_ptr<Transport>& transport, Stream /*stream*/) {
    for (const Exchange exchange : {Exchange::sharded, Exchange::two_level}) {
      const std::vector<TensorSpec> tensors{{"w", 300 * 300, DType::float32, {300, 300}}, {"b", 2000}};
      SharerOptions options{.exchange = exchange, .node = transport->rank() / 2, .shaping = false};
      Sharer before(transport, tensors, options);
      GradientSource source(Pattern::gaussian, tensors[0].elements, transport->rank());
      std::array gradients{source.next(tensors[0].elements), source.next(tensors[1].elements)};
      before.average(std::array{view_of(gradients[0]), view_of(gradients[1])});
      const Bytes state = before.state();

      options.shaping = true;
      Sharer after(transport, tensors, options);
      EXPECT_TRUE(after.restore(std::array{std::span(state)}).exact);
      EXPECT_EQ(download(after.residual("w"), nullptr), download(before.residual("w"), nullptr));
    }
  });
}

TEST(CheckpointFormat, AnotherShapeKeepsTheResiduals) {
  const Bytes stored = shaped_sample();
  Sharer same = sharer_of_shaped_sample();
  Sharer other = sharer_of_shaped_sample({64, 65});
  same.restore(std::array{std::span(stored)});
  EXPECT_FALSE(other.restore(std::array{std::span(stored)}).exact);
  EXPECT_EQ(download(other.residual("w"), nullptr), download(same.residual("w"), nullptr));
}

TEST(CheckpointFormat, ImpossibleShapingBudgetsOrFactorsAreRefused) {
  // "w" is the last tensor, so the index ends with its words: 3 + 65 + 16 * 65 for the rows, 3 + 64 + 16 * 64
  // for the columns, and 9 * 64 bytes of mask.
  const Bytes good = shaped_sample();
  std::int64_t index_bytes = 0;
  std::memcpy(&index_bytes, &good[40], sizeof index_bytes);
  const std::size_t scales = header_bytes + index_bytes - (9 * 64) - (4 * (3 + (17 * 64))) - (4 * 17 * 65);
  const std::size_t factor = scales - (4 * 3) - 8 - 4;
  const std::size_t need = factor - 8;
  const std::vector<std::pair<Bytes, std::string>> cases{
      {sample_with(need, -1.0, good), "an impossible budget"},
      {sample_with(need - 8, 33.0, good), "an impossible budget"},
      {sample_with(factor, -1.0F, good), "an impossible usual factor"},
      {sample_with(factor, 0x1p-130F, good), "an impossible usual factor"},
      {sample_with(factor, INFINITY, good), "an impossible usual factor"},
      {sample_with(factor, NAN, good), "an impossible usual factor"},
      {sample_with(scales - 8, 65'537, good), "a count out of range"},
      {sample_with(scales - 8, 65 << 24, good), "a count out of range"},
      {sample_with(scales, INT32_MAX, good), "a scale out of range"},
      {sample_with(scales, INT32_MIN, good), "a scale out of range"},
      {sample_with(scales + (4 * 65), 1.5F, good), "a direction that is too long"},
      {sample_with(scales + (4 * 65), NAN, good), "a direction that is too long"}};
  for (auto [file, cause] : cases) {
    const auto body = std::span(file).first(file.size() - 4).subspan(header_bytes + index_bytes);
    const std::uint32_t sum = checkpoint::crc32(checkpoint::crc32(0, std::span(file).first(68)), body);
    std::memcpy(&file[file.size() - 4], &sum, sizeof sum);
    const std::array<std::span<const std::byte>, 1> states{file};
    EXPECT_THAT([&] { sharer_of_shaped_sample().restore(states); },
                fails_with(ErrorCode::bad_message, cause));
  }
}

TEST(CheckpointFormat, EveryFlippedBitAndEveryOtherLengthIsRefused) {
  const Bytes good = sample();
  verified_index(good);
  for (std::size_t bit = 0; bit < good.size() * 8; ++bit) {
    Bytes file = good;
    file[bit / 8] ^= std::byte{1} << (bit % 8);
    EXPECT_THAT([&] { verified_index(file); }, fails_with(ErrorCode::bad_message, "the sample")) << bit;
  }
  for (std::size_t size = 0; size < good.size() + 9; ++size) {
    Bytes file = good;
    file.resize(size);
    if (size == good.size()) continue;
    EXPECT_THAT([&] { verified_index(file); }, fails_with(ErrorCode::bad_message, " bytes")) << size;
  }
}

TEST(CheckpointFormat, WrongFieldsUnderRightChecksumsAreRefused) {
  constexpr std::int64_t huge = std::int64_t{1} << 59;
  constexpr std::size_t tensor_count = header_bytes + (8 + 6) + (8 + 9) + (8 + 8);
  constexpr std::size_t first_name = tensor_count + 8 + 8;
  const std::vector<std::pair<Bytes, std::string>> cases{
      {sample_with(8, 3), "format version 3, but this build reads versions 1 to 2"},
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
    EXPECT_THAT([&] { verified_index(bad.first); }, fails_with(ErrorCode::bad_message, bad.second));
  }
}

}  // namespace
}  // namespace gradwire::test
