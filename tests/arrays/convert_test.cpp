#include <bit>
#include <complex>
#include <limits>
#include <numeric>

#include "support/devices.hpp"

namespace gradwire::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr int dtypes = 15;

class Convert : public DeviceTest {
 protected:
  Buffer as(DType dtype, const Buffer& from) {
    Buffer to(device(), dtype, from.size());
    convert(from.view(), to.view(), stream());
    synchronize(device(), stream());
    return to;
  }

  template <class To, class From>
  std::vector<To> as(const std::vector<From>& values) {
    return download<To>(as(dtype_of<To>(), upload(values, device())).view(), stream());
  }

  /// To `dtype`, and back to float64.
  template <class From>
  std::vector<double> through(DType dtype, const std::vector<From>& values) {
    return download<double>(as(DType::float64, as(dtype, upload(values, device()))).view(), stream());
  }

  template <class From>
  void expect_refused(DType dtype, From value, const std::string& text) {
    const Buffer from = upload(std::vector<From>{From{1}, value, value}, device());
    const Buffer to = Buffer::zeros(device(), dtype, 3);
    EXPECT_THAT([&] { convert(from.view(), to.view(), stream()); },
                fails_with(ErrorCode::invalid_argument, "element 1 is " + text))
        << name_of(dtype);
    EXPECT_THAT(download<std::uint8_t>(to.view().as_bytes(), stream()), testing::Each(0));
  }
};
GRADWIRE_ON_ALL_DEVICES(Convert);

TEST_P(Convert, EveryPairOfTypesKeepsWhatBothHold) {
  for (int from = 0; from < dtypes; ++from) {
    for (int to = 0; to < dtypes; ++to) {
      const auto one = static_cast<DType>(from);
      const auto other = static_cast<DType>(to);
      std::vector<double> values{1, 0, 1};
      if (one != DType::boolean && other != DType::boolean) values.push_back(127);
      const Buffer back = as(DType::float64, as(other, as(one, upload(values, device()))));
      EXPECT_EQ(download<double>(back.view(), stream()), values) << name_of(one) << " " << name_of(other);
    }
  }
}

TEST_P(Convert, FloatsRoundToEvenIntegers) {
  EXPECT_THAT(as<std::int32_t>(std::vector{0.5F, 1.5F, 2.5F, -2.5F, 2.7F, -2.7F}),
              testing::ElementsAre(0, 2, 2, -2, 3, -3));
  EXPECT_THAT(as<std::uint8_t>(std::vector{-0.5, 255.49}), testing::ElementsAre(0, 255));
  EXPECT_THAT(as<std::int64_t>(std::vector{-0x1p63}),
              testing::ElementsAre(std::numeric_limits<std::int64_t>::min()));
}

TEST_P(Convert, LongIntegersStayExact) {
  constexpr std::int64_t highest = std::numeric_limits<std::int64_t>::max();
  EXPECT_THAT(as<std::uint64_t>(std::vector{highest}), testing::ElementsAre(highest));
  EXPECT_THAT(as<std::int8_t>(std::vector<std::int64_t>{-128, 127}), testing::ElementsAre(-128, 127));
}

TEST_P(Convert, AgreesWithTheCompilersCasts) {
  std::mt19937_64 random(1);
  std::vector<std::int64_t> integers(3000);
  std::vector<double> reals;
  for (std::int64_t& value : integers) {
    value = static_cast<std::int64_t>(random()) >> (random() % 64);
    reals.push_back(std::ldexp(static_cast<double>(value), static_cast<int>(random() % 260) - 200));
  }
  integers.push_back((std::int64_t{1} << 62) + (std::int64_t{1} << 38) + 1);  // A tie once it is a double.
  EXPECT_EQ(as<float>(integers), std::vector<float>(integers.begin(), integers.end()));
  EXPECT_EQ(as<double>(integers), std::vector<double>(integers.begin(), integers.end()));
  EXPECT_EQ(as<float>(reals), std::vector<float>(reals.begin(), reals.end()));
}

TEST_P(Convert, ShortFloatsAreRoundedOnce) {
  // Just past a tie, by less than a float32 can tell.
  EXPECT_THAT(through(DType::float16, std::vector{1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-11, 0x1p-25 + 0x1p-60}),
              testing::ElementsAre(1 + 0x1p-10, 1, 0x1p-24));
  EXPECT_THAT(through(DType::bfloat16, std::vector{-1 - 0x1p-8 - 0x1p-40, 1 + 0x3p-8 - 0x1p-40, 1e-300}),
              testing::ElementsAre(-1 - 0x1p-7, 1 + 0x1p-7, 0));
  EXPECT_THAT(through(DType::float16, std::vector{65519.99}), testing::ElementsAre(65504));
}

TEST_P(Convert, InfinityAndNanPassBetweenFloats) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::complex64}) {
    EXPECT_THAT(through(dtype, std::vector{infinity, -infinity, not_a_number}),
                testing::ElementsAre(infinity, -infinity, testing::IsNan()));
  }
}

TEST_P(Convert, ComplexValuesKeepBothParts) {
  EXPECT_THAT(as<std::complex<float>>(std::vector{std::complex(0.1, -2.0)}),
              testing::ElementsAre(std::complex(0.1F, -2.0F)));
}

TEST_P(Convert, AValueWithoutAPlaceIsNamedAndNothingChanges) {
  expect_refused(DType::int32, std::int64_t{1} << 31, "2147483648, which int32 cannot hold");
  expect_refused(DType::int32, -(std::int64_t{1} << 31) - 1, "-2147483649");
  expect_refused(DType::int64, std::uint64_t{1} << 63, "9223372036854775808");
  expect_refused(DType::uint64, std::int8_t{-1}, "-1");
  expect_refused(DType::uint64, 0x1p64, "1.8446744073709552e+19");
  expect_refused(DType::uint8, 255.5F, "255.5");
  expect_refused(DType::boolean, std::uint8_t{2}, "2");
  expect_refused(DType::int64, not_a_number, "nan");
  expect_refused(DType::int64, infinity, "inf");
  expect_refused(DType::float16, std::uint16_t{65520}, "65520");
  expect_refused(DType::bfloat16, std::numeric_limits<float>::max(), "3.4");
  expect_refused(DType::complex64, 1e39, "9.9999999999999994e+38");
  expect_refused(DType::float64, std::complex(1.0F, 2.0F), "1+2i");
}

TEST_P(Convert, RefusesViewsThatDoNotPair) {
  const Buffer floats(device(), DType::float32, 4);
  const View same_memory{floats.view().data, 4, DType::int32, device()};
  EXPECT_THAT([&] { convert(floats.view(), same_memory, stream()); },
              fails_with(ErrorCode::invalid_argument, "overlap"));
  EXPECT_THAT([&] { convert(floats.view(), Buffer(device(), DType::int8, 3).view(), stream()); },
              fails_with(ErrorCode::invalid_argument, "4 elements"));
  EXPECT_EQ(as<std::int8_t>(std::vector<double>{}).size(), 0);
}

}  // namespace
}  // namespace gradwire::test
