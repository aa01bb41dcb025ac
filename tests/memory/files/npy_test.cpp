#include "gradwire/npy.hpp"

#include <unistd.h>

#include <array>
#include <fstream>
#include <numeric>
#include <random>
#include <sstream>

#include "support/devices.hpp"

// tests/cli checks the reader and the writer against NumPy. These cases cover what NumPy never writes, and
// the calls that the program does not make.

namespace gradwire::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::ElementsAreArray;

template <class T>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string npy_bytes(const std::string& dictionary, const std::string& data = "") {
  std::string bytes("\x93NUMPY\1\0", 8);
  bytes += static_cast<char>(dictionary.size() % 256);
  bytes += static_cast<char>(dictionary.size() / 256);
  return bytes + dictionary + data;
}

std::string dictionary(const std::string& descr, const std::string& fortran, const std::string& shape) {
  return "{'descr': '" + descr + "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }  \n";
}

template <class T>
std::vector<T> read(NpyReader& reader, std::int64_t offset, std::int64_t count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  reader.read(offset, view_of(values));
  return values;
}

class Npy : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  [[nodiscard]] NpyReader open(const std::string& bytes) const {
    fs::remove(path_);
    std::ofstream(path_, std::ios::binary) << bytes;
    return NpyReader(path_);
  }
  [[nodiscard]] std::string content() const {
    std::ostringstream text;
    text << std::ifstream(path_, std::ios::binary).rdbuf();
    return text.str();
  }
  [[nodiscard]] auto files() const { return std::distance(fs::directory_iterator(folder_), {}); }

  fs::path folder_ = fs::path(testing::TempDir()) / ("gradwire-npy-" + std::to_string(getpid()));
  fs::path path_ = folder_ / "array.npy";
};

TEST_F(Npy, FortranOrderIsReadInCOrderFromAnyOffset) {
  std::vector<float> stored;
  for (int k = 0; k < 4; ++k) {
    for (int j = 0; j < 3; ++j) {
      for (int i = 0; i < 2; ++i) stored.push_back(static_cast<float>((12 * i) + (4 * j) + k));
    }
  }
  NpyReader reader = open(npy_bytes(dictionary("<f4", "True", "(2, 3, 1, 4)"), raw(stored)));
  for (int offset = 0; offset <= 24; ++offset) {
    std::vector<double> expected(static_cast<std::size_t>(24 - offset));
    std::iota(expected.begin(), expected.end(), offset);
    EXPECT_EQ(read<double>(reader, offset, 24 - offset), expected);
  }
}

TEST_F(Npy, OtherSpellingsOfTheHeaderAreRead) {
  NpyReader old =
      open(npy_bytes(R"({"shape":(2L,1L),"fortran_order":False,"descr":">f2"})", "\x3C\x01\xC1\x80"));
  EXPECT_THAT(old.shape(), ElementsAre(2, 1));
  EXPECT_THAT(read<float>(old, 0, 2), ElementsAre(1 + 0x1p-10F, -2.75F));
  EXPECT_EQ(read<Float16>(old, 1, 1)[0].bits, 0xC180);

  NpyReader scalar = open(npy_bytes(dictionary("<f8", "True", "()"), raw<double>({0.1})));
  EXPECT_TRUE(scalar.shape().empty());
  EXPECT_THAT(read<double>(scalar, 0, 1), ElementsAre(0.1));
}

TEST_F(Npy, OnlyFiniteValuesOverflow) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr float largest = std::numeric_limits<float>::max();
  const std::vector<double> stored{-infinity, double{largest} * (1 + 1e-9), 0, -1e39};
  NpyReader reader = open(npy_bytes(dictionary("<f8", "False", "(2, 2)"), raw(stored)));
  EXPECT_THAT(read<float>(reader, 0, 3), ElementsAre(-infinity, largest, 0));
  EXPECT_THAT([&] { read<float>(reader, 1, 3); },
              fails_with(ErrorCode::bad_message, "-1e+39 at index (1, 1) overflows float32"));
}

TEST_F(Npy, DamageIsNamedBeforeAnythingIsAllocated) {
  const auto with_shape = [](const std::string& shape) {
    return npy_bytes(dictionary("<f4", "True", shape));
  };
  std::string ones;
  for (int i = 0; i < 65; ++i) ones += "1,";
  const std::vector<std::pair<std::string, std::string>> cases{
      {with_shape("(1000000, 1000000)"), "needs 4000000000000 bytes of data, and it has 0"},
      {with_shape("(4294967296, 4294967296)"), "too large"},
      {with_shape("(0, 4294967296, 4294967296)"), "too large"},
      {with_shape("(9223372036854775808,)"), "expected a dimension"},
      {with_shape("(-1,)"), "expected a dimension"},
      {with_shape("(1.5,)"), "expected ')'"},
      {with_shape(ones.insert(0, 1, '(') + ")"), "more than 64 dimensions"},
      {with_shape("(0,), 'shape': (0,)"), "repeated key 'shape'"},
      {npy_bytes(dictionary("<f4", "0", "(0,)")), "True or False"},
      {npy_bytes(dictionary("<f4", "True", "(0,)") + "x"), "expected its end"},
      {npy_bytes("{'descr': '<f4', 'shape': ()}"), "lacks the key 'fortran_order'"},
      {npy_bytes("{'descr"), "closing quote"},
      {std::string("\x93NUMPY\4\0", 8), "version is 4.0"},
      {std::string("\x93NUMPY\2\0\xFF\xFF\xFF\xFF", 12), "4294967307 bytes"},
  };
  const std::int64_t before = buffer_allocations();
  for (const auto& one : cases) {
    EXPECT_THAT([&] { return open(one.first); }, fails_with(ErrorCode::bad_message, one.second));
  }
  EXPECT_EQ(buffer_allocations(), before);
}

TEST_F(Npy, EveryTruncationIsRefusedAndNoMutationCrashes) {
  const std::string good = npy_bytes(dictionary(">f8", "True", "(2, 3)"), std::string(48, '\1'));
  for (std::size_t length = 0; length < good.size(); ++length) {
    EXPECT_THAT([&] { return open(good.substr(0, length)); },
                fails_with(ErrorCode::bad_message, "array.npy"));
  }
  std::mt19937 random(1);
  const std::string likely = "0123456789,()'{}: fL";
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = good;
    for (int change = 0; change <= trial % 3; ++change) {
      bytes[random() % bytes.size()] =
          trial % 2 == 0 ? likely[random() % likely.size()] : static_cast<char>(random());
    }
    try {
      NpyReader reader = open(bytes);
      ASSERT_LE(reader.size(), std::ssize(bytes));
      read<float>(reader, 0, reader.size());
      ++accepted;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::bad_message) << error.what();
    }
  }
  EXPECT_GT(accepted, 100);
  EXPECT_LT(accepted, 2000);
}

TEST_F(Npy, BadReadsAreRefused) {
  NpyReader reader = open(npy_bytes(dictionary("<f4", "False", "(2,)"), raw<float>({1, 2})));
  EXPECT_THAT([&] { read<float>(reader, 1, 2); }, fails_with(ErrorCode::invalid_argument, "outside"));
  EXPECT_THAT([&] { read<Float16>(reader, 0, 2); }, fails_with(ErrorCode::invalid_argument, "float16 view"));
  fs::resize_file(path_, fs::file_size(path_) - 1);
  EXPECT_THAT([&] { read<float>(reader, 0, 2); }, fails_with(ErrorCode::io, "shrunk"));
}

TEST_F(Npy, TheOldFileStaysUntilCommit) {
  std::ofstream(path_) << "old";
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  const fs::path link = folder_ / "link.npy";
  fs::create_symlink(path_, link);
  const std::array<std::int64_t, 2> shape{2, 2};
  const std::vector<double> row{1.5, -2};
  {
    NpyWriter abandoned(link, shape, DType::float64);
    abandoned.append(view_of(row));
    EXPECT_THAT([&] { abandoned.commit(); }, fails_with(ErrorCode::invalid_argument, "lacks 2"));
  }
  EXPECT_EQ(files(), 2);

  NpyWriter writer(link, shape, DType::float64);
  writer.append(view_of(row));
  writer.append(view_of(row));
  EXPECT_THAT([&] { writer.append(view_of(row)); }, fails_with(ErrorCode::invalid_argument, "takes 0 more"));
  EXPECT_EQ(content(), "old");
  writer.commit();
  EXPECT_EQ(content().substr(128), raw(row) + raw(row));
  EXPECT_THAT(NpyReader(path_).shape(), ElementsAreArray(shape));
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(files(), 2);
}

TEST_F(Npy, BadArraysAreNotWritten) {
  const std::array<std::int64_t, 1> negative{-1};
  EXPECT_THAT([&] { return NpyWriter(path_, negative, DType::float32); },
              fails_with(ErrorCode::invalid_argument, "(-1,)"));
  EXPECT_THAT([&] { return NpyWriter(path_, {}, DType::bfloat16); },
              fails_with(ErrorCode::invalid_argument, "bfloat16"));
  EXPECT_EQ(files(), 0);
}

}  // namespace
}  // namespace gradwire::test
