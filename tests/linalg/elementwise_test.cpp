#include <cmath>
#include <utility>

#include "linalg/fixture.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using linalg::Binary;
using linalg::matrix_of;
using testing::ElementsAre;
using testing::IsNan;
using Shape = std::pair<std::int64_t, std::int64_t>;

constexpr std::array operations{Binary::add, Binary::multiply, Binary::max, Binary::where_positive};
constexpr std::array<Shape, 6> shapes{{{1, 1}, {2, 3}, {5, 1}, {33, 131}, {0, 3}, {3, 0}}};
constexpr auto invalid = ErrorCode::invalid_argument;

// Rounding a float64 sum or product of two floats gives the float32 result exactly.
float reference(Binary op, double a, double b) {
  if (op == Binary::add) return static_cast<float>(a + b);
  if (op == Binary::multiply) return static_cast<float>(a * b);
  if (op == Binary::max) return static_cast<float>(std::fmax(a, b));
  return b > 0 ? static_cast<float>(a) : 0;
}

class Elementwise : public LinalgTest {
 protected:
  void expect_apply(Binary op, Shape shape, Shape b_shape, std::size_t mix) {
    const auto [rows, columns] = shape;
    HostMatrix a = random_matrix(rows, columns, layouts[mix % 2], 1);
    HostMatrix b = random_matrix(b_shape.first, b_shape.second, layouts[mix / 2 % 2], 0);
    HostMatrix out = random_matrix(rows, columns, layouts[mix / 4], 3);
    const Buffer device_a = upload(a.storage(), device());
    const Buffer device_b = upload(b.storage(), device());
    const Buffer device_out = upload(out.storage(), device());
    linalg::apply(context(), op, a.in(device_a), b.in(device_b), out.in(device_out));
    linalg::apply(context(), op, a.in(device_a), 0.25, a.in(device_a));
    for (std::int64_t i = 0; i < rows; ++i) {
      for (std::int64_t j = 0; j < columns; ++j) {
        out(i, j) = reference(op, a(i, j), b(i % b_shape.first, j % b_shape.second));
        a(i, j) = reference(op, a(i, j), 0.25);
      }
    }
    EXPECT_EQ(download(device_out.view(), stream()), out.storage());
    EXPECT_EQ(download(device_a.view(), stream()), a.storage()) << "with a scalar, in place";
  }
};

TEST_P(Elementwise, ApplyMatchesFloat64AndLeavesThePadding) {
  for (const Binary op : operations) {
    for (const Shape& shape : shapes) {
      for (const Shape& b_shape : {shape, Shape{1, shape.second}, Shape{shape.first, 1}}) {
        for (std::size_t mix = 0; mix < 8; ++mix) {
          SCOPED_TRACE(testing::PrintToString(std::tuple(static_cast<int>(op), shape, b_shape, mix)));
          expect_apply(op, shape, b_shape, mix);
        }
      }
    }
  }
}

TEST_P(Elementwise, MaxKeepsNanAndWherePositiveDoesNotCountItAsPositive) {
  const Buffer a = upload<float>({NAN, 1, NAN, 2}, device());
  const Buffer b = upload<float>({1, NAN, -1, 0}, device());
  const Buffer out(device(), DType::float32, 4);
  const auto result = [&](Binary op) {
    linalg::apply(context(), op, matrix_of(a.view(), 1, 4), matrix_of(b.view(), 1, 4),
                  matrix_of(out.view(), 1, 4));
    return download(out.view(), stream());
  };
  EXPECT_THAT(result(Binary::max), ElementsAre(IsNan(), IsNan(), IsNan(), 2));
  EXPECT_THAT(result(Binary::where_positive), ElementsAre(IsNan(), 0, 0, 0));
}

TEST_P(Elementwise, ColumnSumsMatchFloat64) {
  for (const auto& [rows, columns] : shapes) {
    for (std::size_t mix = 0; mix < 4; ++mix) {
      HostMatrix a = random_matrix(rows, columns, layouts[mix % 2], 3);
      HostMatrix out = random_matrix(1, columns, layouts[mix / 2], 2);
      const Buffer device_a = upload(a.storage(), device());
      const Buffer device_out = upload(out.storage(), device());
      linalg::sum_columns(context(), a.in(device_a), out.in(device_out));
      for (std::int64_t j = 0; j < columns; ++j) {
        double sum = 0;
        for (std::int64_t i = 0; i < rows; ++i) sum += a(i, j);
        out(0, j) = static_cast<float>(sum);
      }
      EXPECT_EQ(download(device_out.view(), stream()), out.storage())
          << rows << " x " << columns << ", " << mix;
    }
  }
}

TEST_P(Elementwise, WrongShapesAndPartialOverlapsAreRefused) {
  const Buffer buffer = Buffer::zeros(device(), DType::float32, 16);
  const auto at = [&](std::int64_t offset, std::int64_t rows, std::int64_t columns) {
    return matrix_of(buffer.view().slice(offset, rows * columns), rows, columns);
  };
  const auto a = at(0, 2, 2);
  const auto adding = [&](linalg::Matrix b, linalg::Matrix out) {
    return [&, b, out] { linalg::apply(context(), Binary::add, a, b, out); };
  };
  EXPECT_THAT(adding(at(4, 3, 2), a), fails_with(invalid, "apply: b must be 2 x 2, not 3 x 2"));
  EXPECT_THAT(adding(a, at(4, 2, 3)), fails_with(invalid, "out must be 2 x 2, not 2 x 3"));
  EXPECT_THAT(adding(a, at(1, 2, 2)), fails_with(invalid, "out overlaps a"));
  EXPECT_THAT(adding(a, a.transposed()), fails_with(invalid, "out overlaps a"));
  EXPECT_THAT(adding(at(0, 1, 2), a), fails_with(invalid, "out overlaps b"));
  EXPECT_THAT([&] { linalg::sum_columns(context(), a, at(4, 2, 1)); }, fails_with(invalid, "must be 1 x 2"));
  EXPECT_THAT([&] { linalg::sum_columns(context(), a, at(2, 1, 2)); }, fails_with(invalid, "out overlaps a"));
}

TEST_P(Elementwise, WarmCallsAllocateNothing) {
  const Buffer buffer = upload<float>({1, 2, 3, 4, 0, 0, 0, 0, 0, 0}, device());
  const auto a = matrix_of(buffer.view().slice(0, 4), 2, 2);
  const auto square = matrix_of(buffer.view().slice(4, 4), 2, 2);
  const auto sums = matrix_of(buffer.view().slice(8, 2), 1, 2);
  const auto step = [&] {
    linalg::apply(context(), Binary::multiply, a, a, square);
    linalg::sum_columns(context(), square, sums);
  };
  step();
  const std::int64_t before = buffer_allocations() + heap_allocations();
  step();
  EXPECT_EQ(buffer_allocations() + heap_allocations(), before);
  EXPECT_THAT(download(sums.storage, stream()), ElementsAre(10, 20));
}

GRADWIRE_ON_ALL_DEVICES(Elementwise);

}  // namespace
}  // namespace gradwire::test
