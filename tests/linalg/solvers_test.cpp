#include "linalg/stage.hpp"

namespace gradwire::test {
namespace {

using namespace linalg;  // NOLINT(google-build-using-namespace): the test calls all of it.
using Values = std::vector<Scalar>;
using Size = std::pair<std::int64_t, std::int64_t>;
using Status = Outcome::Status;

class Solvers : public LinalgTest {
 protected:
  /// Checks P * L * U against a, within the componentwise bound of Gaussian elimination.
  void expect_factors(DType dtype, Size size, Format format) {
    const std::int64_t rank = std::min(size.first, size.second);
    const View pivots = place(DType::int64, Values(rank + 1, -5));
    Stage stage = make_stage(dtype);
    const Operand a = stage.add(size.first, size.second, format, Role::output);
    stage.run([&] { EXPECT_TRUE(getrf(context(), a.matrix(), pivots.slice(0, rank)).ok()); });

    const std::vector<std::int64_t> swaps = download<std::int64_t>(pivots, stream());
    ASSERT_EQ(swaps.back(), -5);
    std::vector<std::int64_t> source(a.rows);
    std::iota(source.begin(), source.end(), 0);
    for (std::int64_t i = 0; i < rank; ++i) std::swap(source[i], source.at(swaps[i] - 1));
    const Element both = stage.after(a);
    const Element lower = [&](auto i, auto j) { return i > j ? both(i, j) : Scalar(i == j ? 1 : 0); };
    const Element upper = [&](auto i, auto j) { return i <= j ? both(i, j) : 0; };
    for (std::int64_t i = 0; i < a.rows; ++i) {
      for (std::int64_t j = 0; j < a.columns; ++j) {
        const Bounded residual = stage.product(stage.before(a)(source[i], j), -1, lower, upper, i, j, rank);
        ASSERT_LE(std::abs(residual.value), residual.bound) << "at " << i << ", " << j;
        // Complex pivots are chosen by the sum of their parts' magnitudes.
        ASSERT_LE(std::abs(lower(i, j)), stage.is_complex() ? 1.42 : 1.0001) << "at " << i << ", " << j;
      }
    }
    stage.accept(a);
    EXPECT_TRUE(stage.is_as_expected());
  }

  void expect_solution(DType dtype, Size size, Format of_a, Format of_b, Op op) {
    const std::int64_t n = size.first;
    const View pivots = place(DType::int64, Values(n));
    Stage stage = make_stage(dtype);
    const Operand a = stage.add(n, n, of_a, Role::output);
    const Operand b = stage.add(n, size.second, of_b, Role::output);
    // Rotated rows of a dominant diagonal: pivoting is needed, and |L| |U| stays near |a|.
    const Element random = stage.before(a);
    stage.set(a, [&](auto i, auto j) { return random(i, j) + (j == (i + 1) % n ? 4.0 * n : 0); });
    stage.run([&] {
      EXPECT_TRUE(getrf(context(), a.matrix(), pivots).ok());
      getrs(context(), op, a.matrix(), pivots, b.matrix());
    });
    const Element matrix = applied(op, stage.before(a));
    for (std::int64_t i = 0; i < n * b.columns; ++i) {
      const Bounded residual =
          stage.product(stage.before(b)(i % n, i / n), -1, matrix, stage.after(b), i % n, i / n, n);
      ASSERT_LE(std::abs(residual.value), 3 * residual.bound) << "at " << i % n << ", " << i / n;
    }
    stage.accept(a);
    stage.accept(b);
    EXPECT_TRUE(stage.is_as_expected());
  }

  /// An orthonormal basis with a * v = value * v proves the values too. Both hold within 8 (n + 2) epsilon,
  /// the second of a's norm.
  void expect_eigenpairs(DType dtype, std::int64_t n, Triangle triangle, Layout layout, bool in_place) {
    Stage stage = make_stage(dtype);
    Format half{.layout = layout, .padding = 2};
    (triangle == Triangle::lower ? half.above : half.below) = 0;
    const Operand a = stage.add(n, n, half, Role::input);
    Operand basis = in_place ? a : stage.add(n, n, {.padding = 1}, Role::output);
    basis.format.below = basis.format.above = Format::all;
    const View values = place(stage.is_single() ? DType::float32 : DType::float64, Values((3 * n) + 1, 99));
    stage.run([&] {
      EXPECT_TRUE(syev(context(), triangle, a.matrix(), {values.slice(2 * n, n), n}).ok());
      EXPECT_TRUE(syev(context(), triangle, a.matrix(), {values, n, 2}, basis.matrix()).ok());
    });

    const Values found = values_of(values);
    const Element matrix = hermitian(triangle, stage.before(a));
    const Element vectors = stage.after(basis);
    const Element dual = applied(Op::adjoint, vectors);
    const double bound = 8 * static_cast<double>(n + 2) * stage.epsilon();
    const double norm = n == 0 ? 0 : std::max(std::abs(found[0]), std::abs(found[2 * (n - 1)]));
    EXPECT_EQ(found.back(), Scalar(99));
    for (std::int64_t j = 0; j < n; ++j) {
      const Scalar value = found[2 * j];
      ASSERT_EQ(found[(2 * j) + 1], Scalar(99));
      ASSERT_TRUE(j == 0 || found[2 * (j - 1)].real() <= value.real());
      ASSERT_LE(std::abs(found[(2 * n) + j] - value), bound * norm) << "without vectors, value " << j;
      for (std::int64_t i = 0; i < n; ++i) {
        ASSERT_LE(std::abs(stage.product(-value * vectors(i, j), 1, matrix, vectors, i, j, n).value),
                  bound * norm);
        ASSERT_LE(std::abs(stage.product(i == j ? -1 : 0, 1, dual, vectors, i, j, n).value), bound);
      }
    }
    stage.accept(basis);
    EXPECT_TRUE(stage.is_as_expected());
  }
};

TEST_P(Solvers, GetrfFactorsEveryShape) {
  for (const DType dtype : all_types) {
    for (const Layout layout : layouts) {
      for (const Size& size : {Size{1, 1}, {2, 3}, {37, 18}, {18, 37}, {40, 40}, {0, 3}, {3, 0}}) {
        SCOPED_TRACE(describe(dtype, {static_cast<int>(layout), size.first, size.second}));
        expect_factors(dtype, size, {.layout = layout, .padding = size.first % 3});
      }
    }
  }
}

TEST_P(Solvers, GetrsSolvesWithEveryOp) {
  for (const DType dtype : all_types) {
    for (std::size_t mix = 0; mix < 4; ++mix) {
      const Format of_a{.layout = layouts[mix % 2], .padding = 1};
      const Format of_b{.layout = layouts[mix / 2], .padding = 2};
      SCOPED_TRACE(describe(dtype, {static_cast<int>(mix)}));
      for (const Op op : ops) expect_solution(dtype, {35, 3}, of_a, of_b, op);
      for (const Size& size : {Size{1, 1}, {0, 2}, {2, 0}})
        expect_solution(dtype, size, of_a, of_b, Op::none);
    }
  }
}

// The types run from narrow to wide on one context, so each finds a workspace that was sized for less.
TEST_P(Solvers, SyevReadsOneTriangleOfAPaddedMatrix) {
  for (const DType dtype : all_types) {
    for (std::size_t mix = 0; mix < 4; ++mix) {
      for (const std::int64_t n : {0, 1, 3, 34}) {
        SCOPED_TRACE(describe(dtype, {static_cast<int>(mix), n}));
        expect_eigenpairs(dtype, n, triangles[mix % 2], layouts[mix / 2], mix % 3 == 0);
      }
    }
  }
}

TEST_P(Solvers, ASingularMatrixIsAnOutcomeWithTheSameFactorsInBothLayouts) {
  const View pivots = place(DType::int64, {0, 0});
  for (const DType dtype : all_types) {
    for (const Layout layout : layouts) {
      const Matrix a = matrix_of(place(dtype, {1, 2, 2, 4}), 2, 2, layout);
      EXPECT_EQ(getrf(context(), a, pivots), (Outcome{Status::singular, 2}));
      EXPECT_EQ(values_of(a.storage),
                (layout == Layout::row_major ? Values{2, 4, 0.5, 0} : Values{2, 0.5, 4, 0}));
      EXPECT_EQ(values_of(pivots), (Values{2, 2}));
    }
  }
}

TEST_P(Solvers, AResultBeyondTheTypeIsNoSuccess) {
  const Matrix a = matrix_of(place(DType::float32, {3e38, 3e38, -3e38, 3e38}), 2, 2);
  EXPECT_EQ(getrf(context(), a, place(DType::int64, {0, 0})), Outcome{Status::overflow});
  const Matrix symmetric = matrix_of(place(DType::float32, Values(4, 3e38)), 2, 2);
  const Vector values = vector_of(place(DType::float32, {7, 7}));
  EXPECT_FALSE(syev(context(), Triangle::lower, symmetric, values).ok());
  EXPECT_EQ(values_of(values.storage), (Values{7, 7}));
}

TEST_P(Solvers, InfAndNanAreAnOutcomeAndChangeNothing) {
  const View pivots = place(DType::int64, {0, 0, 0});
  const Vector values = vector_of(place(DType::float32, {7, 7, 7}));
  const Scalar imaginary_inf{1, std::numeric_limits<double>::infinity()};
  for (const Layout layout : layouts) {
    for (const auto& [dtype, poison] : {std::pair{DType::float32, nan}, {DType::complex64, imaginary_inf}}) {
      Stage stage = make_stage(dtype);
      const Operand a = stage.add(3, 3, {.layout = layout, .padding = 1}, Role::output);
      stage.set(a, [&, bad = poison](auto i, auto j) { return i == 2 && j == 1 ? bad : 1; });
      stage.run([&] {
        EXPECT_EQ(getrf(context(), a.matrix(), pivots), Outcome{Status::not_finite});
        EXPECT_EQ(syev(context(), Triangle::lower, a.matrix(), values, a.matrix()),
                  Outcome{Status::not_finite});
      });
      EXPECT_TRUE(stage.is_as_expected());
    }
  }
  EXPECT_EQ(values_of(pivots), Values(3, 0));
  EXPECT_EQ(values_of(values.storage), Values(3, 7));
}

TEST_P(Solvers, BadArgumentsAreNamed) {
  const View memory = place(DType::float32, Values(16));
  const Matrix a = matrix_of(memory, 2, 2);
  const Matrix b = matrix_of(memory.slice(8, 4), 2, 2);
  const Vector values = vector_of(memory.slice(14, 2));
  const View pivots = place(DType::int64, {1, 2, 3, 0});
  const auto factoring = [&](View swaps) {
    return [=, this] { static_cast<void>(getrf(context(), a, swaps)); };
  };
  expect_refusal("getrf: pivots must have size 2, not 4", factoring(pivots));
  expect_refusal("getrf: pivots must be int64, not float32", factoring(values.storage));

  const auto solving = [&](std::int64_t first_pivot, Matrix sides) {
    return [=, this] { getrs(context(), Op::none, a, pivots.slice(first_pivot, 2), sides); };
  };
  expect_refusal("getrs: pivots[1] must be from 1 to 2, not 3", solving(1, b));
  expect_refusal("getrs: b must be 2 x 1, not 4 x 1", solving(0, matrix_of(b.storage, 4, 1)));
  expect_refusal("getrs: b overlaps factors", solving(0, a));

  const auto analysing = [&](Matrix matrix, Vector spectrum, Matrix basis) {
    return [=, this] { static_cast<void>(syev(context(), Triangle::upper, matrix, spectrum, basis)); };
  };
  expect_refusal("syev: a must be square, not 2 x 3", analysing(matrix_of(memory, 2, 3), values, b));
  expect_refusal("values must have size 2, not 16", analysing(a, vector_of(memory), b));
  expect_refusal("values must be float32, not int64", analysing(a, vector_of(pivots), b));
  expect_refusal("vectors must be 2 x 2, not 1 x 2", analysing(a, values, b.block(0, 0, 1, 2)));
  expect_refusal("vectors overlaps values", analysing(a, b.row(1), b));
  const View claimed{memory.data, std::int64_t{1} << 31, DType::float32, device()};
  expect_refusal("a has order 32001; the limit is 32000",
                 analysing(matrix_of(claimed, 32001, 32001), values, b));
}

GRADWIRE_ON_ALL_DEVICES(Solvers);

}  // namespace
}  // namespace gradwire::test
