#include "linalg/kernels/fold.hpp"
#include "linalg/kernels/map.hpp"
#include "linalg/stage.hpp"

namespace gradwire::test {
namespace {

using namespace linalg;  // NOLINT(google-build-using-namespace): the test calls all of it.
using Values = std::vector<Scalar>;
using Size = std::pair<std::int64_t, std::int64_t>;

constexpr double inf = std::numeric_limits<double>::infinity();

/// Operand k has the layout of bit k of `mix`.
struct Case {
  DType dtype;
  Size size;
  std::size_t mix;
  std::int64_t padding;
  bool aligned;

  Operand add(Stage& stage, int k, Role role, std::optional<Size> other = {}) const {
    const auto [rows, columns] = other.value_or(size);
    return stage.add(rows, columns, {.layout = layouts[(mix >> k) % 2], .padding = padding}, role, aligned);
  }
};

// Rounding a float64 sum, product or quotient of two floats gives the float32 result exactly.
double reference(Binary op, double a, double b) {
  const std::array results{a + b, a - b, a * b, a / b, std::fmax(a, b), b > 0 ? a : 0};
  return results[static_cast<std::size_t>(op)];
}

long double reference(Unary op, long double a) {
  constexpr std::array<long double (*)(long double), 12> functions{
      sinl, cosl, tanl, asinl, acosl, atanl, sinhl, coshl, tanhl, asinhl, acoshl, atanhl};
  return functions[static_cast<std::size_t>(op)](a);
}

class Elementwise : public LinalgTest {
 protected:
  /// Contiguous, padded and misaligned, around the edges of packs and tiles, and empty.
  static void for_each_case(std::span<const DType> dtypes, int operands,
                            const std::function<void(const Case&)>& body) {
    for (const DType dtype : dtypes) {
      for (const Size& size : {Size{1, 1}, {2, 3}, {5, 1}, {1, 9}, {35, 21}, {0, 3}, {3, 0}}) {
        for (std::size_t mix = 0; mix < 1U << operands; ++mix) {
          for (const auto& [padding, aligned] : {std::pair{0, true}, {0, false}, {3, true}}) {
            SCOPED_TRACE(
                describe(dtype, {size.first, size.second, static_cast<int>(mix), padding, aligned ? 1 : 0}));
            body({dtype, size, mix, padding, aligned});
            if (HasFailure()) return;
          }
        }
      }
    }
  }

  [[nodiscard]] Matrix row_of(const Values& values, DType dtype = DType::float32) {
    return matrix_of(place(dtype, values), 1, std::ssize(values));
  }
};

TEST_P(Elementwise, CopiesAndFills) {
  for_each_case(all_types, 2, [&](const Case& given) {
    Stage stage = make_stage(given.dtype);
    const Size turned{given.size.second, given.size.first};
    const Operand a = given.add(stage, 0, Role::input);
    const std::array outs{given.add(stage, 1, Role::output), given.add(stage, 1, Role::output, turned),
                          given.add(stage, 1, Role::output, turned), given.add(stage, 1, Role::output),
                          given.add(stage, 1, Role::output)};
    const Scalar value = stage.rounded({0.1, -0.3});
    stage.run([&] {
      linalg::copy(context(), a.matrix(), outs[0].matrix());
      transpose(context(), a.matrix(), outs[1].matrix());
      adjoint(context(), a.matrix(), outs[2].matrix());
      fill(context(), outs[3].matrix(), value);
      clear(context(), outs[4].matrix());
    });
    for (std::size_t k = 0; k < ops.size(); ++k) {
      const Element element = applied(ops[k], stage.before(a));
      stage.expect(outs[k], [&](auto i, auto j) { return Bounded{element(i, j)}; });
    }
    stage.expect(outs[3], [&](auto, auto) { return Bounded{value}; });
    stage.expect(outs[4], [&](auto, auto) { return Bounded{}; });
    EXPECT_TRUE(stage.is_as_expected());
  });
}

TEST_P(Elementwise, BinaryOperationsAreCorrectlyRounded) {
  int turn = 0;
  for_each_case(real_types, 3, [&](const Case& given) {
    // 7 is prime to the counts of layouts and paddings, so every operation meets each of them.
    const auto op = static_cast<Binary>(turn++ % 7 % 6);
    Stage stage = make_stage(given.dtype);
    const Operand a = given.add(stage, 0, Role::input);
    const std::array bs{given.add(stage, 1, Role::input),
                        given.add(stage, 1, Role::input, Size{1, a.columns}),
                        given.add(stage, 1, Role::input, Size{a.rows, 1})};
    std::vector<Operand> outs;
    while (outs.size() < 6) outs.push_back(given.add(stage, 2, Role::output));
    stage.run([&] {
      for (std::size_t k = 0; k < bs.size(); ++k)
        apply(context(), op, a.matrix(), bs[k].matrix(), outs[k].matrix());
      apply(context(), op, outs[3].matrix(), 0.1, outs[3].matrix());
      apply(context(), op, outs[4].matrix(), a.matrix(), outs[4].matrix());
      apply(context(), op, a.matrix(), outs[5].matrix(), outs[5].matrix());
    });
    const auto expect = [&](const Operand& out, const Element& left, const Element& right) {
      stage.expect(out, [&](auto i, auto j) {
        return Bounded{stage.rounded(reference(op, left(i, j).real(), right(i, j).real()))};
      });
    };
    for (std::size_t k = 0; k < bs.size(); ++k) {
      const Element b = stage.before(bs[k]);
      expect(outs[k], stage.before(a), [&](auto i, auto j) { return b(i % bs[k].rows, j % bs[k].columns); });
    }
    expect(outs[3], stage.before(outs[3]), [&](auto, auto) { return stage.rounded(0.1); });
    expect(outs[4], stage.before(outs[4]), stage.before(a));
    expect(outs[5], stage.before(a), stage.before(outs[5]));
    EXPECT_TRUE(stage.is_as_expected()) << "op " << static_cast<int>(op);
  });
}

// CUDA documents at most 4 units in the last place for these functions, and glibc less.
TEST_P(Elementwise, FunctionsAreWithinFiveEpsilonAndNanOutsideTheirDomains) {
  for (const DType dtype : real_types) {
    for (int index = 0; index < 2 * 12; ++index) {
      const auto op = static_cast<Unary>(index / 2);
      const bool in_place = index % 2 == 0;
      const Case given{dtype, {19, 23}, 2, in_place ? 0 : 3, true};
      Stage stage = make_stage(dtype);
      const Operand a = given.add(stage, 0, in_place ? Role::output : Role::input);
      const Operand out = in_place ? a : given.add(stage, 1, Role::output);
      const Element input = stage.before(a);
      stage.set(a,
                [&](auto i, auto j) { return input(i, j) * std::ldexp(1.0, static_cast<int>(i % 8) - 2); });
      stage.run([&] { apply(context(), op, a.matrix(), out.matrix()); });
      stage.expect(out, [&](auto i, auto j) {
        const auto value = static_cast<double>(reference(op, input(i, j).real()));
        return Bounded{value, 5 * stage.epsilon() * std::abs(value)};
      });
      EXPECT_TRUE(stage.is_as_expected()) << describe(dtype, {index});
    }
  }
}

TEST_P(Elementwise, ReductionsMatchPlainLoops) {
  for_each_case(real_types, 1, [&](const Case& given) {
    Stage stage = make_stage(given.dtype);
    const Operand a = given.add(stage, 0, Role::input);
    const Operand sums = given.add(stage, 0, Role::output, Size{1, a.columns});
    const Operand results = stage.add_vector(4, 1, Role::output);
    const Element element = stage.before(a);
    const double pivot = a.storage.size == 0 ? 0 : element(a.rows - 1, a.columns - 1).real();
    std::array<std::int64_t, 6> counts{};
    stage.run([&] {
      for (int k = 0; k < 4; ++k)
        reduce(context(), static_cast<Reduction>(k), a.matrix(), results.storage.slice(k, 1));
      for (int k = 0; k < 6; ++k)
        counts[k] = count_if(context(), a.matrix(), static_cast<Comparison>(k), pivot);
      sum_columns(context(), a.matrix(), sums.matrix());
    });

    std::array<double, 4> totals{0, inf, -inf, 0};
    std::vector<double> column_sums(a.columns);
    std::array<std::int64_t, 3> sides{};
    for (std::int64_t i = 0; i < a.rows * a.columns; ++i) {
      const double value = element(i / a.columns, i % a.columns).real();
      totals = {totals[0] + value, std::min(totals[1], value), std::max(totals[2], value),
                std::max(totals[3], std::abs(value))};
      column_sums[i % a.columns] += value;
      ++sides[(value >= pivot ? 1 : 0) + (value > pivot ? 1 : 0)];
    }
    const auto [less, equal, greater] = sides;
    EXPECT_EQ(counts, (std::array{less, less + equal, equal, less + greater, greater + equal, greater}));
    // Every sum of the random values is exact in float64.
    stage.expect(results, [&](auto k, auto) { return Bounded{stage.rounded(totals[k])}; });
    stage.expect(sums, [&](auto, auto j) { return Bounded{stage.rounded(column_sums[j])}; });
    EXPECT_TRUE(stage.is_as_expected());
  });
}

// Large enough for every thread of a GPU to go round its loops more than once.
TEST_P(Elementwise, LargeMatricesLoseNoElement) {
  constexpr std::int64_t rows = 2053;
  constexpr std::int64_t columns = 2503;
  const Buffer buffer(device(), DType::float32, rows * columns);
  const Matrix whole = matrix_of(buffer.view(), rows, columns);
  const Matrix inner = whole.block(1, 1, rows - 2, columns - 2);
  fill(context(), whole, 1);
  apply(context(), Binary::add, inner, 2, inner);
  set(context(), whole, rows - 1, columns - 1, -7);
  set(context(), inner, 1000, 1000, 5);
  const std::int64_t inside = inner.rows * inner.columns;
  EXPECT_EQ(reduce(context(), Reduction::sum, whole), (rows * columns) + (2 * inside) - 8 + 2);
  EXPECT_EQ(count_if(context(), inner.transposed(), Comparison::equal, 3), inside - 1);
  EXPECT_EQ(reduce(context(), Reduction::max_magnitude, whole), 7);
  EXPECT_EQ(reduce(context(), Reduction::max, whole), 5);
  EXPECT_EQ(reduce(context(), Reduction::min, inner), 3);
}

TEST_P(Elementwise, MaxDoesNotDependOnMin) {
  const Matrix a = row_of({3, -7, 5});
  EXPECT_EQ(reduce(context(), Reduction::max, a), 5);
  EXPECT_EQ(reduce(context(), Reduction::min, a), -7);
  EXPECT_EQ(reduce(context(), Reduction::max, a), 5);
  EXPECT_EQ(reduce(context(), Reduction::max, row_of({-3, -1})), -1);
}

TEST_P(Elementwise, CountsAgreeWithTheOperatorsAtTheEdgesOfTheType) {
  const std::vector<double> edges{-inf, -0x1.FFFFFEp127, -0x1p-149, -0.0, 0, 0x1p-149, 1, 1 + 0x1p-23, inf};
  for (const DType dtype : real_types) {
    const Matrix a = row_of(Values(edges.begin(), edges.end()), dtype);
    for (const double value : edges) {
      std::array<std::int64_t, 6> expected{};
      std::array<std::int64_t, 6> found{};
      for (int k = 0; k < 6; ++k) {
        for (const double x : edges) {
          expected[k] +=
              std::array{x<value, x <= value, x == value, x != value, x >= value, x> value}[k] ? 1 : 0;
        }
        found[k] = count_if(context(), a, static_cast<Comparison>(k), value);
      }
      EXPECT_EQ(found, expected) << value;
    }
  }
}

TEST_P(Elementwise, ATransposeOfSeveralTilesLeavesThePadding) {
  constexpr std::int64_t rows = 70;
  constexpr std::int64_t columns = 131;
  Values source(rows * (columns + 1));
  std::iota(source.begin(), source.end(), 0.0);
  Values expected(columns * (rows + 2), -1);
  for (std::int64_t i = 0; i < rows; ++i) {
    for (std::int64_t j = 0; j < columns; ++j)
      expected[(j * (rows + 2)) + i] = source[(i * (columns + 1)) + j];
  }
  for (const DType dtype : {DType::float32, DType::float64, DType::complex64, DType::complex128}) {
    const Matrix out{place(dtype, Values(expected.size(), -1)), columns, rows, Layout::row_major, rows + 2};
    transpose(context(), Matrix{place(dtype, source), rows, columns, Layout::row_major, columns + 1}, out);
    EXPECT_TRUE(values_of(out.storage) == expected) << name_of(dtype);
  }
}

TEST_P(Elementwise, NanFollowsTheStatedRules) {
  for (const DType dtype : real_types) {
    for (std::size_t where = 0; where < 6; ++where) {
      Values values{2, -4, 0.1, 3, -0.0};
      values.insert(values.begin() + static_cast<int>(where), nan);
      const Matrix a = row_of(values, dtype);
      const std::array skipping{1.1, -4.0, 3.0, 4.0};
      for (int k = 0; k < 4; ++k) {
        EXPECT_TRUE(std::isnan(reduce(context(), static_cast<Reduction>(k), a))) << k << " at " << where;
        EXPECT_NEAR(reduce(context(), static_cast<Reduction>(k), a, Nans::skip), skipping[k], 1e-8);
      }
      std::array<std::int64_t, 12> counts{};
      for (int k = 0; k < 12; ++k)
        counts[k] = count_if(context(), a, static_cast<Comparison>(k % 6), k < 6 ? 0 : NAN);
      EXPECT_EQ(counts, (std::array<std::int64_t, 12>{1, 2, 1, 5, 4, 3, 0, 1, 1, 5, 1, 0}));
      EXPECT_TRUE(contains(context(), a, 0.1));
    }
  }
  const Matrix out = row_of(Values(4));
  const auto nans_of = [&](Binary op) {
    apply(context(), op, row_of({nan, 1, nan, 2}), row_of({1, nan, -1, 0}), out);
    std::string marks;
    for (const Scalar value : values_of(out.storage)) marks += std::isnan(value.real()) ? 'n' : '-';
    return marks;
  };
  EXPECT_EQ(nans_of(Binary::max), "nnn-");
  EXPECT_EQ(nans_of(Binary::where_positive), "n---");
}

TEST_P(Elementwise, SearchAndClearLeaveOutThePadding) {
  const Matrix a{place(DType::float32, {1, 1, 0, 9, 1, 1, 0, 9}), 2, 2, Layout::row_major, 4};
  EXPECT_FALSE(contains(context(), a, 0));
  EXPECT_TRUE(contains(context(), a, 1));
  clear(context(), a);
  EXPECT_EQ(values_of(a.storage), (Values{0, 0, 0, 9, 0, 0, 0, 9}));
}

TEST_P(Elementwise, GetAndSetAgreeWithTheDeviceAndCheckTheirBounds) {
  for (const DType dtype : all_types) {
    const Matrix a{place(dtype, {1, 2, 0, 3, 4, 0, 5, 6}), 2, 3, Layout::column_major, 3};
    for (int k = 0; k < 5; ++k) EXPECT_EQ(get(context(), a, k % 2, k / 2), Scalar(k + 1));
    const Scalar value{-8, dtype == DType::complex64 || dtype == DType::complex128 ? 0.5 : 0};
    set(context(), a, 1, 1, value);
    EXPECT_EQ(get(context(), a, 1, 1), value);
    EXPECT_EQ(values_of(a.storage), (Values{1, 2, 0, 3, value, 0, 5, 6}));
    expect_refusal("at (2, 0) are outside a matrix of 2 x 3",
                   [&] { static_cast<void>(get(context(), a, 2, 0)); });
    expect_refusal("at (0, -1) are outside", [&] { set(context(), a, 0, -1, 0); });
    EXPECT_EQ(dotu(context(), a.row(0), a.row(0)), Scalar(1 + 9 + 25));
    EXPECT_EQ(dotu(context(), a.column(0), a.column(2)), Scalar(5 + 12));
  }
}

TEST_P(Elementwise, WrongShapesTypesAndOverlapsAreRefused) {
  const View memory = place(DType::float32, Values(16));
  const auto at = [&](std::int64_t offset, std::int64_t rows, std::int64_t columns) {
    return matrix_of(memory.slice(offset, rows * columns), rows, columns);
  };
  const Matrix a = at(0, 2, 2);
  const Matrix complex = row_of({0}, DType::complex64);
  const auto adding = [&](Matrix b, Matrix out) {
    return [=, this] { apply(context(), Binary::add, a, b, out); };
  };
  expect_refusal("apply: b must be 2 x 2, not 3 x 2", adding(at(4, 3, 2), a));
  expect_refusal("out must be 2 x 2, not 2 x 3", adding(a, at(4, 2, 3)));
  expect_refusal("out overlaps a", adding(a, at(1, 2, 2)));
  expect_refusal("out overlaps a", adding(a, a.transposed()));
  expect_refusal("out overlaps b", adding(at(0, 1, 2), a));
  expect_refusal("op 12 is unknown", [&] { apply(context(), Unary{12}, a, a); });
  expect_refusal("a must be float32 or float64, not complex64",
                 [&] { apply(context(), Unary::sin, complex, complex); });
  expect_refusal("transpose: out must be 3 x 2, not 2 x 3",
                 [&] { transpose(context(), at(0, 2, 3), at(6, 2, 3)); });
  expect_refusal("transpose: out overlaps a", [&] { transpose(context(), at(0, 2, 3), at(0, 3, 2)); });
  expect_refusal("fill: value must be real", [&] { fill(context(), a, {0, 1}); });
  expect_refusal("out must be 1 x 2", [&] { sum_columns(context(), a, at(4, 2, 1)); });
  expect_refusal("out overlaps a", [&] { sum_columns(context(), a, at(2, 1, 2)); });
  expect_refusal("result overlaps a", [&] { reduce(context(), Reduction::sum, a, memory.slice(3, 1)); });
  expect_refusal("result must be int64, not float32",
                 [&] { count_if(context(), a, Comparison::less, 0, memory.slice(4, 1)); });
  expect_refusal("is outside the matrix's 16 elements",
                 [&] { static_cast<void>(Matrix{memory, 3, 3, Layout::row_major, INT64_MAX}.row(2)); });
}

GRADWIRE_ON_ALL_DEVICES(Elementwise);

// The CPU runs a kernel from start to end. Here it is cut up as on a GPU.
TEST(Kernels, TasksAndSharesCoverEachElementOnce) {
  namespace inner = linalg::detail;
  for (const inner::Extent extent : {inner::Extent{1, 1003}, {7, 45}, {90, 3}}) {
    const std::int64_t leading = extent.length + 2;
    std::vector<float> values(extent.lines * leading);
    const inner::Lines lines{values.data(), leading, 1};
    const inner::Map<float, inner::BinaryPack> map({.scalar = 1, .extent = extent, .a = lines, .out = lines},
                                                   {Binary::add});
    for (std::int64_t task = map.tasks() - 1; task >= 0; --task)
      extent.lines == 1 ? map(task) : map.run_in_tiles(task);
    double expected = 0;
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      ASSERT_EQ(values[i], i % leading < extent.length ? 1 : 0) << i;
      expected += values[i] * static_cast<float>(i + 1);
      values[i] = static_cast<float>(i + 1);
    }

    const inner::Fold<float, inner::FoldCall::Kind::sum> fold({.extent = extent, .a = lines});
    for (const std::int64_t shares : {5, 12, 29, 512}) {
      double total = 0;
      for (std::int64_t first = 0; first < shares; ++first) total += fold.share(first, shares);
      EXPECT_EQ(total, expected) << extent.lines << " lines in " << shares << " shares";
    }
  }
}

}  // namespace
}  // namespace gradwire::test
