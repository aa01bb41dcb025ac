#include <unistd.h>

#include <fstream>
#include <numeric>
#include <random>
#include <span>
#include <sstream>

#include "gradwire/array_file.hpp"
#include "support/devices.hpp"
#include "support/stall.hpp"
#include "support/temporary_folder.hpp"

// tests/cli checks every type against NumPy, and against ND4J streams that Python assembles. These cases
// cover unusual and damaged files, and the calls that the program does not make.

namespace gradwire::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::ElementsAreArray;
using Shape = std::vector<std::int64_t>;
using namespace std::string_literals;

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

std::string big_endian(const Shape& values, int width) {
  std::string bytes;
  for (const std::int64_t value : values) {
    for (int byte = width - 1; byte >= 0; --byte) bytes += static_cast<char>(value >> (8 * byte));
  }
  return bytes;
}

std::string record(const std::string& type, std::int64_t count, const std::string& data = "",
                   const std::string& mode = "MIXED_DATA_TYPES") {
  const bool is_old = mode != "MIXED_DATA_TYPES" && mode != "LONG_SHAPE";
  return big_endian({std::ssize(mode)}, 2) + mode + big_endian({count}, is_old ? 4 : 8) +
         big_endian({std::ssize(type)}, 2) + type + data;
}

/// An array stream of int16, whose data counts up from 0.
std::string nd4j_array(const Shape& shape_record, std::int64_t count) {
  Shape data(static_cast<std::size_t>(count));
  std::iota(data.begin(), data.end(), 0);
  return record("LONG", std::ssize(shape_record), big_endian(shape_record, 8)) +
         record("SHORT", count, big_endian(data, 2));
}

/// The header of ND4J 0.4. `numbers` are the rank, the sizes and the strides.
std::string plain_header(const Shape& numbers, const std::string& kind = "real") {
  return big_endian(numbers, 4) + "\0\5float"s + big_endian({std::ssize(kind)}, 2) + kind;
}

template <class T>
std::vector<T> read(ArrayReader& reader, std::int64_t offset, std::int64_t count) {
  std::vector<T> values(static_cast<std::size_t>(count));
  reader.read(offset, view_of(values), nullptr);
  return values;
}

class ArrayFile : public testing::Test {
 protected:
  [[nodiscard]] ArrayReader open(const std::string& bytes) const {
    fs::remove(path_);
    std::ofstream(path_, std::ios::binary) << bytes;
    return ArrayReader(path_);
  }
  [[nodiscard]] std::string content() const {
    std::ostringstream text;
    text << std::ifstream(path_, std::ios::binary).rdbuf();
    return text.str();
  }
  [[nodiscard]] auto files() const { return std::distance(fs::directory_iterator(folder_), {}); }

  TemporaryFolder temporary_;
  fs::path folder_ = temporary_.path;
  fs::path path_ = folder_ / "array.npy";
};

TEST_F(ArrayFile, FortranOrderIsReadInCOrderFromAnyOffset) {
  std::vector<float> stored;
  for (int k = 0; k < 4; ++k) {
    for (int j = 0; j < 3; ++j) {
      for (int i = 0; i < 2; ++i) stored.push_back(static_cast<float>((12 * i) + (4 * j) + k));
    }
  }
  ArrayReader reader = open(npy_bytes(dictionary("<f4", "True", "(2, 3, 1, 4)"), raw(stored)));
  for (int offset = 0; offset <= 24; ++offset) {
    std::vector<double> expected(static_cast<std::size_t>(24 - offset));
    std::iota(expected.begin(), expected.end(), offset);
    EXPECT_EQ(read<double>(reader, offset, 24 - offset), expected);
  }
}

TEST_F(ArrayFile, OtherSpellingsOfTheHeaderAreRead) {
  ArrayReader old =
      open(npy_bytes(R"({"shape":(2L,1L),"fortran_order":False,"descr":">f2"})", "\x3C\x01\xC1\x80"));
  EXPECT_THAT(old.shape(), ElementsAre(2, 1));
  EXPECT_THAT(read<float>(old, 0, 2), ElementsAre(1 + 0x1p-10F, -2.75F));
  EXPECT_EQ(read<Float16>(old, 1, 1)[0].bits, 0xC180);

  ArrayReader scalar = open(npy_bytes(dictionary("<f8", "True", "()"), raw<double>({0.1})));
  EXPECT_TRUE(scalar.shape().empty());
  EXPECT_THAT(read<double>(scalar, 0, 1), ElementsAre(0.1));
}

TEST_F(ArrayFile, OnlyFiniteValuesOverflow) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr float largest = std::numeric_limits<float>::max();
  const std::vector<double> stored{-infinity, double{largest} * (1 + 1e-9), 0, -1e39};
  ArrayReader reader = open(npy_bytes(dictionary("<f8", "False", "(2, 2)"), raw(stored)));
  EXPECT_THAT(read<float>(reader, 0, 3), ElementsAre(-infinity, largest, 0));
  EXPECT_THAT([&] { read<float>(reader, 1, 3); },
              fails_with(ErrorCode::invalid_argument, "-1e+39 at index (1, 1) does not fit float32"));
}

TEST_F(ArrayFile, DamageIsNamedBeforeAnythingIsAllocated) {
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
      {npy_bytes(dictionary("<c16", "False", "(576460752303423488,)")), "too large"},
      {npy_bytes(dictionary("<f16", "False", "(0,)")), "extended precision"},
      {record("INT", -1, "1234", "HEAP"), "impossible length -1"},
      {record("INT", 0x7FFFFFFF, "1234", "DIRECT"), "needs 8589934588 bytes of data, and it has 4"},
      {record("LONG", std::int64_t{1} << 61), "impossible length 2305843009213693952"},
      {record("FLOAT", 1, "12345"), "more than one array"},
      {record("COMPRESSED", 4, "1234"), "a COMPRESSED buffer"},
      {record("UTF8", 1), "UTF8 strings"},
      {record("UNKNOWN", std::int64_t{1} << 40), "unknown element type 'UNKNOWN'"},
      {record("INT", 4, big_endian({0, 0, 1, 'c'}, 4)) + record("INT", 1, "1234", "X"), "mode 'X'"},
      {nd4j_array({1, 3, 1, 0, 1, 'c'}, 3) + "x", "more than one array"},
      {nd4j_array({1, 3, 1, 0, 1, 'c'}, 4), "shape (3,) does not fit the data's length of 4"},
      {nd4j_array({2, -1, -3, 3, 1, 0, 1, 'c'}, 3), "shape (-1, -3) does not fit"},
      {nd4j_array({2, 1LL << 32, 1LL << 32, 1, 1, 0, 1, 'c'}, 0), "does not fit"},
      {nd4j_array({2, 2, 2, 1, 1, 0, 1, 'c'}, 4), "strides (1, 1) are not"},
      {nd4j_array({1, 3, -1, 0, 1, 'c'}, 3), "strides (-1,) are not"},
      {nd4j_array({1, 3, 1, 65536 + 8388608, 1, 'c'}, 3), "another type than the data's SHORT"},
      {nd4j_array({1, 3, 1, 2, 1, 'c'}, 3), "sparse"},
      {nd4j_array({9, 3, 1, 0, 1, 'c'}, 3), "damaged"},
      {nd4j_array({1, 3, 1, 0, 1, 'x'}, 3), "damaged"},
      {plain_header({1, 1, 1}, "unreal"), "expected 'real', found 'unreal'"},
      {plain_header({2, -1, -3, 3, 1}), "shape (-1, -3) is impossible"},
      {plain_header({2, 1 << 30, 1 << 20, 1 << 20, 1}), "needs 4503599627370496 bytes"},
      {plain_header({2, 2, 2, 4, 1}) + std::string(16, '1'), "strides (4, 1) are not"},
      // A view was saved with the whole buffer that it lies in, and without its offset.
      {plain_header({1, 1, 1}) + record("FLOAT", 2, "12345678", "HEAP"),
       "does not fit the data's length of 2"},
  };
  const std::int64_t before = buffer_allocations();
  for (const auto& one : cases) {
    EXPECT_THAT([&] { return open(one.first); }, fails_with(ErrorCode::bad_message, one.second));
  }
  EXPECT_EQ(buffer_allocations(), before);
}

TEST_F(ArrayFile, EveryTruncationIsRefusedAndNoMutationCrashes) {
  std::mt19937 random(1);
  const std::string likely = "0123456789,()'{}: fL\0\1\2\3"s;
  for (const std::string& good :
       {npy_bytes(dictionary(">f8", "True", "(2, 3)"), std::string(48, '\1')),
        nd4j_array({2, 2, 3, 3, 1, 0, 1, 'c'}, 6), record("INT", 2, "12345678", "HEAP"),
        plain_header({2, 3, 4, 1, 3}) + record("FLOAT", 12, std::string(48, '\1'), "HEAP")}) {
    for (std::size_t length = 0; length < good.size(); ++length) {
      EXPECT_THAT([&] { return open(good.substr(0, length)); },
                  fails_with(ErrorCode::bad_message, "array.npy"));
    }
    int accepted = 0;
    for (int trial = 0; trial < 1500; ++trial) {
      std::string bytes = good;
      for (int change = 0; change <= trial % 3; ++change) {
        bytes[random() % bytes.size()] =
            trial % 2 == 0 ? likely[random() % likely.size()] : static_cast<char>(random());
      }
      try {
        ArrayReader reader = open(bytes);
        ASSERT_LE(reader.size(), std::ssize(bytes));
        read<std::complex<double>>(reader, 0, reader.size());
        ++accepted;
      } catch (const Error& error) {
        ASSERT_EQ(error.code(), ErrorCode::bad_message) << error.what();
      }
    }
    EXPECT_GT(accepted, 50);
    EXPECT_LT(accepted, 1000);
  }
}

TEST_F(ArrayFile, Nd4jBufferHasTheKnownBytes) {
  const std::string bytes = "\x00\x10MIXED_DATA_TYPES\0\0\0\0\0\0\0\2\0\5FLOAT\x3F\x80\0\0\xC0\0\0\0"s;
  ArrayReader reader = open(bytes);
  EXPECT_EQ(reader.format(), ArrayFormat::nd4j_buffer);
  EXPECT_THAT(reader.shape(), ElementsAre(2));
  const std::vector<float> values = read<float>(reader, 0, 2);
  EXPECT_THAT(values, ElementsAre(1, -2));

  ArrayWriter writer(path_, {2}, DType::float32, ArrayFormat::nd4j_buffer);
  writer.append(view_of(values), nullptr);
  writer.commit();
  EXPECT_EQ(content(), bytes);
}

TEST_F(ArrayFile, Nd4jArraysFollowTheirStrides) {
  struct Case {
    Shape shape_record;
    Shape shape;
    Shape values;
  };
  const std::vector<Case> cases{
      {{2, 2, 3, 1, 2, 65536, 1, 'f'}, {2, 3}, {0, 2, 4, 1, 3, 5}},
      {{3, 2, 2, 2, 2, 4, 1, 0, 0, 'c'}, {2, 2, 2}, {0, 1, 4, 5, 2, 3, 6, 7}},  // Permuted in place.
      {{3, 2, 1, 2, 1, std::numeric_limits<std::int64_t>::max(), 2, 0, 1, 'f'}, {2, 1, 2}, {0, 2, 1, 3}},
      {{2, 1, 3, 1, 1, 0, 1, 'c'}, {1, 3}, {0, 1, 2}},
      {{0, 65536, 1, 'c'}, {}, {0}},
      {{0, 0, 0, 65536, 1, 'c'}, {}, {0}},
      {{0, 65536 + 8, 1, 'c'}, {0}, {}},
      {{2, 0, 3, 0, 0, 65536 + 8, 1, 'c'}, {0, 3}, {}},
  };
  for (const Case& one : cases) {
    const std::int64_t size = std::ssize(one.values);
    ArrayReader reader = open(nd4j_array(one.shape_record, size));
    EXPECT_EQ(reader.shape(), one.shape);
    EXPECT_EQ(read<std::int64_t>(reader, 0, size), one.values);
    EXPECT_EQ(read<std::int64_t>(reader, size / 2, size - (size / 2)),
              Shape(one.values.begin() + (size / 2), one.values.end()));
  }
}

TEST_F(ArrayFile, AfterAPlainHeaderTheRecordDecidesTheType) {
  ArrayReader reader =
      open(plain_header({2, 1, 1, 1, 1}) + record("DOUBLE", 1, "\xC0\4\0\0\0\0\0\0"s, "HEAP"));
  EXPECT_EQ(reader.dtype(), DType::float64);
  EXPECT_THAT(read<double>(reader, 0, 1), ElementsAre(-2.5));
}

TEST_F(ArrayFile, RawPairsOfBytesAreBfloat16OnlyOnRequest) {
  // This is the dtype that ml_dtypes gives NumPy.
  const std::string bytes = npy_bytes(dictionary("<V2", "False", "(2,)"), "\0\x3E\x20\xC0"s);
  EXPECT_THAT([&] { return open(bytes); }, fails_with(ErrorCode::bad_message, "as_bfloat16"));
  ArrayReader reader(path_, {.as_bfloat16 = true});
  EXPECT_EQ(reader.dtype(), DType::bfloat16);
  EXPECT_THAT(read<float>(reader, 0, 2), ElementsAre(0.125F, -2.5F));
}

TEST_F(ArrayFile, SaveRefusesANameThatTellsNoFormat) {
  const std::vector<float> one{1};
  for (const char* name : {"weights", "weights.npz", "weights.pt", "weights.npy.tmp"}) {
    EXPECT_THAT([&] { save(folder_ / name, view_of(one), {1}, nullptr); },
                fails_with(ErrorCode::invalid_argument, name + "': its name tells no format"s));
  }
  EXPECT_EQ(files(), 0);
  save(folder_ / "WEIGHTS.NPY", view_of(one), {1}, nullptr);
  EXPECT_EQ(ArrayReader(folder_ / "WEIGHTS.NPY").format(), ArrayFormat::npy);
}

TEST_F(ArrayFile, AnyTrueByteBecomesOne) {
  ArrayReader reader = open(record("BOOL", 3, "\0\1\xFE"s));
  std::vector<std::uint8_t> bytes(3);
  reader.read(0, {bytes.data(), 3, DType::boolean}, nullptr);
  EXPECT_THAT(bytes, ElementsAre(0, 1, 1));
}

TEST_F(ArrayFile, BadReadsAreRefused) {
  ArrayReader reader = open(npy_bytes(dictionary("<f4", "False", "(2,)"), raw<float>({1, 2})));
  EXPECT_THAT([&] { read<float>(reader, 1, 2); }, fails_with(ErrorCode::invalid_argument, "outside"));
  fs::resize_file(path_, fs::file_size(path_) - 1);
  EXPECT_THAT([&] { read<float>(reader, 0, 2); }, fails_with(ErrorCode::io, "shrunk"));
}

TEST_F(ArrayFile, TheOldFileStaysUntilCommit) {
  std::ofstream(path_) << "old";
  fs::permissions(path_, fs::perms::owner_read | fs::perms::owner_write);
  const fs::path link = folder_ / "link.npy";
  fs::create_symlink(path_, link);
  const Shape shape{2, 2};
  const std::vector<double> row{1.5, -2};
  {
    ArrayWriter abandoned(link, shape, DType::float64, ArrayFormat::npy);
    abandoned.append(view_of(row), nullptr);
    EXPECT_THAT([&] { abandoned.commit(); }, fails_with(ErrorCode::invalid_argument, "lacks 2"));
  }
  EXPECT_EQ(files(), 2);

  ArrayWriter writer(link, shape, DType::float64, ArrayFormat::npy);
  writer.append(view_of(row), nullptr);
  writer.append(view_of(row), nullptr);
  EXPECT_THAT([&] { writer.append(view_of(row), nullptr); },
              fails_with(ErrorCode::invalid_argument, "takes 0 more"));
  EXPECT_EQ(content(), "old");
  writer.commit();
  EXPECT_EQ(content().substr(128), raw(row) + raw(row));
  EXPECT_THAT(ArrayReader(path_).shape(), ElementsAreArray(shape));
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(fs::is_symlink(link));
  EXPECT_EQ(files(), 2);
}

TEST_F(ArrayFile, BadArraysAreNotWritten) {
  const auto expect_refusal = [&](const Shape& shape, DType dtype, ArrayFormat format, const char* cause) {
    EXPECT_THAT([&] { return ArrayWriter(path_, shape, dtype, format); },
                fails_with(ErrorCode::invalid_argument, "array.npy': "s + cause));
  };
  expect_refusal({-1}, DType::float32, ArrayFormat::npy, "no npy file has the shape (-1,)");
  expect_refusal({}, DType::bfloat16, ArrayFormat::npy, ".npy has no bfloat16; convert it to float32");
  expect_refusal({}, DType::complex64, ArrayFormat::nd4j, "ND4J has no complex64");
  expect_refusal(Shape(33, 1), DType::float32, ArrayFormat::nd4j, "ND4J takes up to 32 dimensions");
  expect_refusal({2}, DType::int64, ArrayFormat::nd4j32, "the 32-bit streams hold float16");
  expect_refusal({2, 1 << 30}, DType::int32, ArrayFormat::nd4j32_buffer, "the 32-bit streams hold up to");
  expect_refusal({0, 1LL << 31}, DType::int32, ArrayFormat::nd4j32, "the 32-bit streams hold up to");

  const std::vector<float> three(3);
  EXPECT_THAT([&] { save(path_, view_of(three), {2, 2}, nullptr); },
              fails_with(ErrorCode::invalid_argument, "(2, 2) does not fit 3 elements"));
  EXPECT_THAT(
      [&] { ArrayWriter(path_, {3}, DType::int32, ArrayFormat::npy).append(view_of(three), nullptr); },
      fails_with(ErrorCode::invalid_argument, "int32 elements, not 3 of float32"));
  EXPECT_EQ(files(), 0);
}

class ArrayFileOnDevice : public DeviceTest {
 protected:
  /// More than two of the pieces in which data passes through host memory.
  static constexpr std::int64_t count = (1 << 19) + 3;

  void TearDown() override {
    for (const fs::path& path : paths_) fs::remove(path);
  }

  static Shape counting() {
    Shape values(count);
    std::iota(values.begin(), values.end(), 1);
    return values;
  }

  fs::path stem_ = fs::path(testing::TempDir()) / ("gradwire-device-array-" + std::to_string(getpid()));
  std::vector<fs::path> paths_{stem_.string() + ".npy", stem_.string() + ".bin"};
};

TEST_P(ArrayFileOnDevice, DataIsSavedWholeAndInStreamOrder) {
  const Shape values = counting();
  const Buffer source = upload(values, device());
  for (const fs::path& path : paths_) {
    const Buffer data = Buffer::zeros(device(), DType::int64, count);
    const Stall stall(device(), Seconds{0.05}, stream());
    copy(source.view(), data.view(), stream());
    save(path, data.view(), {1, count}, stream());
    EXPECT_EQ(ArrayReader(path).format(), path == paths_[0] ? ArrayFormat::npy : ArrayFormat::nd4j);

    const Array loaded = load(path, device());
    EXPECT_EQ(loaded.data.view().device, device());
    EXPECT_THAT(loaded.shape, ElementsAre(1, count));
    EXPECT_TRUE(download<std::int64_t>(loaded.data.view(), stream()) == values);
    EXPECT_TRUE(download<std::int64_t>(data.view(), stream()) == values);
  }
}

TEST_P(ArrayFileOnDevice, AValueThatDoesNotFitChangesNothing) {
  Shape values = counting();
  values.back() = std::int64_t{1} << 31;
  save(paths_[1], view_of(values), {count}, nullptr);
  ArrayReader reader(paths_[1]);
  const Buffer target = Buffer::zeros(device(), DType::int32, count - 1);
  EXPECT_THAT([&] { reader.read(1, target.view(), stream()); },
              fails_with(ErrorCode::invalid_argument, "2147483648 at index (524290,) does not fit int32"));
  EXPECT_EQ(std::ranges::max(download<std::int32_t>(target.view(), stream())), 0);

  reader.read(0, target.view(), stream());
  EXPECT_TRUE(std::ranges::equal(download<std::int32_t>(target.view(), stream()),
                                 std::span(values).first(count - 1)));
}

GRADWIRE_ON_ALL_DEVICES(ArrayFileOnDevice);

}  // namespace
}  // namespace gradwire::test
