// Damage to message files, byte by byte, which would take too long through the program.

#include <zlib.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "cli/message/file.hpp"
#include "support/devices.hpp"

namespace gradwire::cli {
namespace {

using test::fails_with;

class MessageFile : public testing::Test {
 protected:
  void SetUp() override {
    std::ostringstream content;
    content << std::ifstream(GRADWIRE_SAMPLE_FILE, std::ios::binary).rdbuf();
    sample_ = content.str();
    ASSERT_EQ(reading(sample_)().shape(), (Shape{30, 50}));
  }
  void TearDown() override { std::filesystem::remove(path_); }

  [[nodiscard]] std::function<Message()> reading(const std::string& content) const {
    std::filesystem::remove(path_);
    std::ofstream(path_, std::ios::binary) << content;
    return [this] { return read_message(path_); };
  }

  /// The sample with one field changed, under a checksum that matches.
  template <class T>
  [[nodiscard]] std::string forged(std::size_t offset, T value) const {
    std::string content = sample_;
    std::memcpy(&content[offset], &value, sizeof value);
    const std::size_t covered = content.size() - sizeof(std::uint32_t);
    const auto checksum =
        static_cast<std::uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(content.data()), covered));
    std::memcpy(&content[covered], &checksum, sizeof checksum);
    return content;
  }

  std::string sample_;
  std::string path_ = testing::TempDir() + "gradwire-message-" + std::to_string(getpid());
};

TEST_F(MessageFile, EveryTruncationIsRefused) {
  for (std::size_t length = 1; length < sample_.size(); ++length) {
    ASSERT_THAT(reading(sample_.substr(0, length)), fails_with(ErrorCode::bad_message, "truncated"))
        << length;
  }
  EXPECT_THAT(reading(sample_ + '\0'), fails_with(ErrorCode::bad_message, "too long"));
}

TEST_F(MessageFile, AFlippedBitInAnyByteIsRefused) {
  constexpr std::size_t header_bytes = 40;
  for (std::size_t byte = 0; byte < sample_.size(); ++byte) {
    for (std::size_t bit = 0; bit < 8; ++bit) {
      if (byte >= header_bytes && bit != byte % 8) continue;
      std::string content = sample_;
      content[byte] = static_cast<char>(content[byte] ^ (1 << bit));
      ASSERT_THAT(reading(content),
                  fails_with(ErrorCode::bad_message, byte < header_bytes ? path_ : "checksum"))
          << "byte " << byte << ", bit " << bit;
    }
  }
}

TEST_F(MessageFile, AMatchingChecksumDoesNotExcuseTheContent) {
  const auto refused = [](const char* cause) { return fails_with(ErrorCode::bad_message, cause); };
  EXPECT_THAT(reading(forged(4, 2)), refused("its version is 2"));
  EXPECT_THAT(reading(forged(8, std::numeric_limits<double>::quiet_NaN())), refused("its budget is nan"));
  EXPECT_THAT(reading(forged(16, 65)), refused("65 dimensions"));
  EXPECT_THAT(reading(forged(24, std::int64_t{-30})), refused("the shape (-30, 50)"));
  EXPECT_THAT(reading(forged(24, std::int64_t{1} << 62)), refused("2^40"));
  EXPECT_THAT(reading(forged(56, 0)), refused("other tensors"));
  EXPECT_THAT(reading(forged(44, 2)), refused("version 2"));
  EXPECT_THAT(reading(forged(48, 1)), refused("not finite"));
  EXPECT_THAT(reading(forged(64, -1.0F)), refused("step size -1"));
}

TEST_F(MessageFile, AHugeShapeIsRefusedBeforeAnyBufferIsAllocated) {
  const auto read = reading(forged(24, std::int64_t{1} << 34));
  const std::int64_t before = buffer_allocations();
  EXPECT_THAT(read, fails_with(ErrorCode::bad_message, "truncated"));
  EXPECT_EQ(buffer_allocations(), before);
}

}  // namespace
}  // namespace gradwire::cli
