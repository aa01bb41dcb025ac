#include <cmath>
#include <limits>

#include "linalg/fixture.hpp"

namespace gradwire::test {
namespace {

using linalg::gemm;
using linalg::matrix_of;
using testing::Each;

struct Shape {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
};

class Gemm : public LinalgTest {
 protected:
  void expect_product(Shape shape, std::array<Layout, 3> layout, std::int64_t padding) {
    constexpr double alpha = 0.75;
    constexpr double beta = -0.5;
    HostMatrix a = random_matrix(shape.m, shape.k, layout[0], padding);
    HostMatrix b = random_matrix(shape.k, shape.n, layout[1], padding);
    HostMatrix c = random_matrix(shape.m, shape.n, layout[2], padding);
    const Buffer device_a = upload(a.storage(), device());
    const Buffer device_b = upload(b.storage(), device());
    const Buffer device_c = upload(c.storage(), device());
    gemm(context(), alpha, a.in(device_a), b.in(device_b), beta, c.in(device_c));
    const std::vector<float> found = download(device_c.view(), stream());

    // Each of the k + 2 operations on a term may round, in any order.
    const double relative_bound = static_cast<double>(shape.k + 2) * std::numeric_limits<float>::epsilon();
    for (std::int64_t i = 0; i < shape.m; ++i) {
      for (std::int64_t j = 0; j < shape.n; ++j) {
        double sum = beta * c(i, j);
        double magnitude = std::abs(sum);
        for (std::int64_t l = 0; l < shape.k; ++l) {
          const double term = alpha * a(i, l) * b(l, j);
          sum += term;
          magnitude += std::abs(term);
        }
        ASSERT_NEAR(found[c.index(i, j)], sum, relative_bound * magnitude) << "at " << i << ", " << j;
        c(i, j) = found[c.index(i, j)];
      }
    }
    EXPECT_EQ(found, c.storage()) << "the padding changed";
  }
};

TEST_P(Gemm, MatchesAFloat64ProductInEveryLayout) {
  for (const Shape shape :
       {Shape{2, 3, 4}, {1, 1, 1}, {1, 7, 5}, {37, 65, 130}, {0, 3, 2}, {3, 0, 2}, {3, 2, 0}}) {
    for (std::size_t mix = 0; mix < 8; ++mix) {
      for (const std::int64_t padding : {0, 3}) {
        SCOPED_TRACE(testing::Message() << "m " << shape.m << ", n " << shape.n << ", k " << shape.k
                                        << ", layouts " << mix << ", padding " << padding);
        expect_product(shape, {layouts[mix % 2], layouts[mix / 2 % 2], layouts[mix / 4]}, padding);
      }
    }
  }
}

TEST_P(Gemm, DoesNotReadTheResultWhenBetaIsZero) {
  const Buffer ones = upload(std::vector<float>(6, 1), device());
  for (const std::int64_t k : {0, 3}) {
    const Buffer c = upload(std::vector<float>(4, NAN), device());
    const auto a = matrix_of(ones.view(), 2, k);
    gemm(context(), 1, a, a.transposed(), 0, matrix_of(c.view(), 2, 2));
    EXPECT_THAT(download(c.view(), stream()), Each(static_cast<float>(k)));
  }
}

TEST_P(Gemm, KeepsTheBitsThatTf32WouldDrop) {
  constexpr std::int64_t n = 512;
  constexpr float value = 1 + 0x1p-20F;
  std::vector<float> identity(n * n);
  for (std::int64_t i = 0; i < n; ++i) identity[(i * n) + i] = 1;
  const Buffer a = upload(std::vector<float>(n * n, value), device());
  const Buffer b = upload(identity, device());
  const Buffer c(device(), DType::float32, n * n);
  gemm(context(), 1, matrix_of(a.view(), n, n), matrix_of(b.view(), n, n), 0, matrix_of(c.view(), n, n));
  EXPECT_THAT(download(c.view(), stream()), Each(value));
}

TEST_P(Gemm, BadArgumentsAreNamed) {
  const Buffer buffer = Buffer::zeros(device(), DType::float32, 16);
  const auto a = matrix_of(buffer.view().slice(0, 6), 2, 3);
  const auto b = matrix_of(buffer.view().slice(6, 6), 3, 2);
  const auto c = matrix_of(buffer.view().slice(12, 4), 2, 2);
  const auto expect_refusal = [&](linalg::Matrix x, linalg::Matrix y, linalg::Matrix z, const char* text) {
    EXPECT_THAT([&] { gemm(context(), 1, x, y, 0, z); }, fails_with(ErrorCode::invalid_argument, text));
  };
  expect_refusal(a, a, c, "gemm: b must be 3 x 3, not 2 x 3");
  expect_refusal(a, b, matrix_of(c.storage, 1, 2), "c must be 2 x 2, not 1 x 2");
  expect_refusal(a, b, matrix_of(a.storage, 2, 2), "c overlaps a");
  expect_refusal(a, b, matrix_of(buffer.view().slice(11, 4), 2, 2), "c overlaps b");
  expect_refusal(matrix_of(a.storage.as_bytes(), 2, 3), b, c, "a must be float32, not uint8");
  expect_refusal(matrix_of(a.storage, -2, 3), b, c, "a cannot be -2 x 3");
  expect_refusal({a.storage, 2, 3, Layout::row_major, 2}, b, c, "a has leading dimension 2, but needs 3");
  expect_refusal({a.storage, 2, 3, Layout::row_major, 4}, b, c, "does not fit in its 6 elements");
  expect_refusal({a.storage, 2, 3, Layout::row_major, INT64_MAX}, b, c, "does not fit");
  expect_refusal({a.storage, 1, 3, Layout::row_major, INT64_MAX}, b, matrix_of(c.storage, 1, 2), "2^31");
  expect_refusal(a, matrix_of(View{nullptr, 6, DType::float32, device()}, 3, 2), c, "b is null");
  expect_refusal(a, matrix_of(View{b.storage.data, 6, DType::float32, Device::cuda(9)}, 3, 2), c,
                 "b is on cuda:9");
}

GRADWIRE_ON_ALL_DEVICES(Gemm);

TEST(Contexts, RefuseWhatIsNotThere) {
  EXPECT_THAT([] { return linalg::Context(Device::cuda(99), nullptr); },
              fails_with(ErrorCode::unavailable, "cuda:99"));
  EXPECT_THAT([] { linalg::set_cpu_threads(0); }, fails_with(ErrorCode::invalid_argument, "not 0"));
}

}  // namespace
}  // namespace gradwire::test
