#include "linalg/stage.hpp"

namespace gradwire::test {
namespace {

using namespace linalg;  // NOLINT(google-build-using-namespace): the test calls all of it.
using Kind = Format::Kind;

constexpr std::array kinds{Kind::dense, Kind::banded, Kind::packed};
constexpr Scalar some_alpha{0.75, -0.375};
constexpr Scalar some_beta{-0.5, 1.25};

/// A square routine takes `rows` for its order, and `below` for the width of its band.
struct Shape {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t below;
  std::int64_t above;
  std::int64_t padding;
  std::int64_t x_stride;
  std::int64_t y_stride;
};

constexpr std::array<Shape, 6> shapes{{{2, 3, 0, 1, 0, 1, 1},
                                       {35, 19, 3, 1, 3, 2, 3},
                                       {5, 9, 6, 2, 1, 1, 2},
                                       {1, 1, 0, 0, 2, 3, 1},
                                       {0, 3, 1, 1, 0, 1, 2},
                                       {3, 0, 1, 0, 1, 2, 1}}};

struct Case {
  DType dtype;
  Layout layout;
  Shape shape;

  [[nodiscard]] bool is_real() const { return dtype == DType::float32 || dtype == DType::float64; }

  [[nodiscard]] Format triangular(Kind kind, Triangle triangle) const {
    const std::int64_t width = kind == Kind::banded ? shape.below : Format::all;
    return {kind, layout, shape.padding, triangle == Triangle::lower ? width : 0,
            triangle == Triangle::lower ? 0 : width};
  }
};

class Level2 : public LinalgTest {
 protected:
  static void for_each_case(const std::function<void(const Case&)>& body) {
    for (const DType dtype : all_types) {
      for (const Layout layout : layouts) {
        for (const Shape& shape : shapes) {
          SCOPED_TRACE(describe(dtype, {static_cast<int>(layout), shape.rows, shape.columns}));
          body({dtype, layout, shape});
          if (HasFailure()) return;
        }
      }
    }
  }

  static void for_each_triangular_case(const std::function<void(const Case&, Format)>& body) {
    for_each_case([&](const Case& given) {
      for (const Kind kind : kinds) {
        for (const Triangle triangle : triangles) {
          SCOPED_TRACE(describe(given.dtype, {static_cast<int>(kind), static_cast<int>(triangle)}));
          body(given, given.triangular(kind, triangle));
        }
      }
    });
  }

  /// Checks y = alpha * a * x + beta * y with some scalars, then with a beta of 0 on a y of NaN, then with an
  /// alpha of 0 on an x of NaN.
  static void expect_products(Stage& stage, const Element& a, const Operand& x, const Operand& y,
                              const std::function<void(Scalar, Scalar)>& call) {
    for (const auto& [alpha, beta] : {std::pair{some_alpha, some_beta}, {some_alpha, 0}, {0, some_beta}}) {
      const Scalar by_product = stage.rounded(alpha);
      const Scalar by_y = stage.rounded(beta);
      if (by_y == 0.0) stage.set(y, [](auto, auto) { return nan; });
      if (by_product == 0.0) {
        stage.set(y, [](auto i, auto) { return Scalar(i, 1); });
        stage.set(x, [](auto, auto) { return nan; });
      }
      stage.run([&] { call(by_product, by_y); });
      stage.expect(y, [&](auto i, auto) {
        const Scalar start = by_y == 0.0 ? 0 : by_y * stage.before(y)(i, 0);
        return stage.product(start, by_product, a, stage.before(x), i, 0, by_product == 0.0 ? 0 : x.rows);
      });
      EXPECT_TRUE(stage.is_as_expected()) << "alpha " << by_product << ", beta " << by_y;
    }
  }

  void multiply_hermitian(bool symmetric, Scalar alpha, const Operand& a, Vector x, Scalar beta, Vector y) {
    const Kind kind = a.format.kind;
    if (kind == Kind::dense)
      (symmetric ? symv : hemv)(context(), a.triangle(), alpha, a.matrix(), x, beta, y);
    if (kind == Kind::banded) (symmetric ? sbmv : hbmv)(context(), alpha, a.banded(), x, beta, y);
    if (kind == Kind::packed) (symmetric ? spmv : hpmv)(context(), alpha, a.packed(), x, beta, y);
  }

  void run_triangular(bool solve, Op op, Diagonal diagonal, const Operand& a, Vector x) {
    const Kind kind = a.format.kind;
    if (kind == Kind::dense) (solve ? trsv : trmv)(context(), a.triangle(), op, diagonal, a.matrix(), x);
    if (kind == Kind::banded) (solve ? tbsv : tbmv)(context(), op, diagonal, a.banded(), x);
    if (kind == Kind::packed) (solve ? tpsv : tpmv)(context(), op, diagonal, a.packed(), x);
  }

  void expect_triangular(const Case& given, Format format, Op op, Diagonal diagonal) {
    const std::int64_t n = given.shape.rows;
    const bool unit = diagonal == Diagonal::unit;
    Stage stage = make_stage(given.dtype);
    const Operand a = stage.add(n, n, format, Role::input);
    const Operand x = stage.add_vector(n, given.shape.x_stride, Role::output);
    const Element stored = stage.before(a);
    // A dominant diagonal keeps the solution near the size of x.
    stage.set(a, [&](auto i, auto j) {
      if (i != j) return stored(i, j) / static_cast<double>(n);
      return unit ? nan : stored(i, i) + 3.0;
    });
    const Element matrix = applied(op, [&](auto i, auto j) { return unit && i == j ? 1 : stored(i, j); });

    stage.run([&] { run_triangular(false, op, diagonal, a, x.vector()); });
    stage.expect(x, [&](auto i, auto) { return stage.product(0, 1, matrix, stage.before(x), i, 0, n); });
    EXPECT_TRUE(stage.is_as_expected()) << "multiplying";

    stage.run([&] { run_triangular(true, op, diagonal, a, x.vector()); });
    for (std::int64_t i = 0; i < n; ++i) {
      const Bounded residual = stage.product(stage.before(x)(i, 0), -1, matrix, stage.after(x), i, 0, n);
      ASSERT_LE(std::abs(residual.value), residual.bound) << "solving, in row " << i;
    }
    stage.accept(x);
    EXPECT_TRUE(stage.is_as_expected()) << "solving";
  }

  void update_hermitian(bool symmetric, Scalar alpha, Vector x, std::optional<Vector> y, const Operand& a) {
    if (a.format.kind == Kind::dense) {
      if (y) return (symmetric ? syr2 : her2)(context(), a.triangle(), alpha, x, *y, a.matrix());
      return (symmetric ? syr : her)(context(), a.triangle(), alpha.real(), x, a.matrix());
    }
    if (y) return (symmetric ? spr2 : hpr2)(context(), alpha, x, *y, a.packed());
    (symmetric ? spr : hpr)(context(), alpha.real(), x, a.packed());
  }
};

TEST_P(Level2, GemvAndGbmv) {
  for_each_case([&](const Case& given) {
    const Shape shape = given.shape;
    for (const Format format :
         {Format{Kind::dense, given.layout, shape.padding},
          Format{Kind::banded, given.layout, shape.padding, shape.below, shape.above}}) {
      for (const Op op : ops) {
        SCOPED_TRACE(describe(given.dtype, {static_cast<int>(format.kind), static_cast<int>(op)}));
        Stage stage = make_stage(given.dtype);
        const Operand a = stage.add(shape.rows, shape.columns, format, Role::input);
        const Operand x = stage.add_vector(op == Op::none ? a.columns : a.rows, shape.x_stride, Role::input);
        const Operand y = stage.add_vector(op == Op::none ? a.rows : a.columns, shape.y_stride, Role::output);
        expect_products(stage, applied(op, stage.before(a)), x, y, [&](Scalar alpha, Scalar beta) {
          if (format.kind == Kind::banded)
            return gbmv(context(), op, alpha, a.banded(), x.vector(), beta, y.vector());
          gemv(context(), op, alpha, a.matrix(), x.vector(), beta, y.vector());
        });
      }
    }
  });
}

TEST_P(Level2, SymmetricAndHermitianProducts) {
  for_each_triangular_case([&](const Case& given, Format format) {
    for (const bool symmetric : {false, true}) {
      if (symmetric && !given.is_real()) continue;
      const std::int64_t n = given.shape.rows;
      Stage stage = make_stage(given.dtype);
      const Operand a = stage.add(n, n, format, Role::input);
      const Operand x = stage.add_vector(n, given.shape.x_stride, Role::input);
      const Operand y = stage.add_vector(n, given.shape.y_stride, Role::output);
      const Element matrix = hermitian(a.triangle(), stage.before(a));
      stage.set(a, matrix);
      expect_products(stage, matrix, x, y, [&](Scalar alpha, Scalar beta) {
        multiply_hermitian(symmetric, alpha, a, x.vector(), beta, y.vector());
      });
    }
  });
}

TEST_P(Level2, TriangularProductsAndSolutions) {
  for_each_triangular_case([&](const Case& given, Format format) {
    for (const Op op : ops) {
      for (const Diagonal diagonal : {Diagonal::stored, Diagonal::unit}) {
        SCOPED_TRACE(describe(given.dtype, {static_cast<int>(op), static_cast<int>(diagonal)}));
        expect_triangular(given, format, op, diagonal);
      }
    }
  });
}

TEST_P(Level2, GeneralUpdates) {
  for_each_case([&](const Case& given) {
    for (const auto update : {ger, geru, gerc}) {
      if (update == ger && !given.is_real()) continue;
      const Shape shape = given.shape;
      Stage stage = make_stage(given.dtype);
      const Operand a =
          stage.add(shape.rows, shape.columns, {Kind::dense, given.layout, shape.padding}, Role::output);
      const Operand x = stage.add_vector(a.rows, shape.x_stride, Role::input);
      const Operand y = stage.add_vector(a.columns, shape.y_stride, Role::input);
      const Scalar alpha = stage.rounded(some_alpha);
      stage.run([&] { update(context(), alpha, x.vector(), y.vector(), a.matrix()); });
      const Element row = applied(update == gerc ? Op::adjoint : Op::transpose, stage.before(y));
      stage.expect(a, [&](auto i, auto j) {
        return stage.product(stage.before(a)(i, j), alpha, stage.before(x), row, i, j, 1);
      });
      EXPECT_TRUE(stage.is_as_expected()) << (update == gerc ? "gerc" : "ger or geru");
    }
  });
}

TEST_P(Level2, SymmetricAndHermitianUpdates) {
  for_each_triangular_case([&](const Case& given, Format format) {
    if (format.kind == Kind::banded) return;
    for (int variant = 0; variant < (given.is_real() ? 4 : 2); ++variant) {
      const int rank = 1 + (variant % 2);
      const std::int64_t n = given.shape.rows;
      Stage stage = make_stage(given.dtype);
      const Operand a = stage.add(n, n, format, Role::output);
      const Operand x = stage.add_vector(n, given.shape.x_stride, Role::input);
      const Operand y = rank == 1 ? x : stage.add_vector(n, given.shape.y_stride, Role::input);
      stage.set(a, hermitian(a.triangle(), stage.before(a)));
      const Scalar alpha = rank == 1 ? some_alpha.real() : stage.rounded(some_alpha);
      stage.run([&] {
        update_hermitian(variant >= 2, alpha, x.vector(),
                         rank == 1 ? std::nullopt : std::optional(y.vector()), a);
      });
      // (alpha x, conj(alpha) y) times (y, x)^H.
      const Element left = [&](auto i, auto k) {
        return k == 0 ? alpha * stage.before(x)(i, 0) : std::conj(alpha) * stage.before(y)(i, 0);
      };
      const Element right = [&](auto k, auto j) { return std::conj(stage.before(k == 0 ? y : x)(j, 0)); };
      stage.expect(a, [&](auto i, auto j) {
        return stage.product(stage.before(a)(i, j), 1, left, right, i, j, rank);
      });
      EXPECT_TRUE(stage.is_as_expected()) << "variant " << variant;
    }
  });
}

TEST_P(Level2, ComplexUpdatesChangeTheMatrixAloneAndKeepEveryBitOfAlpha) {
  using Values = std::vector<Scalar>;
  const Scalar i{0, 1};
  const Scalar fine{1 + 0x1p-40, 2};
  const Vector x = vector_of(place(DType::complex128, {1, 2}));
  const Vector y = vector_of(place(DType::complex128, {i, 1, 0}));
  const auto updated = [&](auto update, Scalar alpha) {
    const View a = place(DType::complex128, Values(6));
    update(context(), alpha, x, y, matrix_of(a, 2, 3));
    return values_of(a);
  };
  EXPECT_EQ(updated(geru, 1), (Values{i, 1, 0, 2.0 * i, 2, 0}));
  EXPECT_EQ(updated(gerc, 1), (Values{-i, 1, 0, -2.0 * i, 2, 0}));
  EXPECT_EQ(updated(gerc, fine)[1], fine);
  EXPECT_EQ(values_of(x.storage), (Values{1, 2}));
  EXPECT_EQ(values_of(y.storage), (Values{i, 1, 0}));
}

TEST_P(Level2, BadArgumentsAreNamed) {
  const View memory = place(DType::float32, std::vector<Scalar>(16));
  const Matrix wide = matrix_of(memory, 2, 3);
  const Matrix square = matrix_of(memory, 2, 2);
  const Vector two = vector_of(memory.slice(9, 2));
  const Vector three = vector_of(memory.slice(12, 3));
  const Vector inside = vector_of(memory.slice(3, 2));
  const Vector complex = vector_of(place(DType::complex64, {0, 0}));
  const auto multiplying = [&](Op op, Scalar alpha, Vector x, Vector y) {
    return [=, this] { gemv(context(), op, alpha, wide, x, 0, y); };
  };
  expect_refusal("layout 2 is unknown",
                 [&] { gemv(context(), Op::none, 1, matrix_of(memory, 2, 3, Layout{2}), three, 0, two); });
  expect_refusal("triangle 9 is unknown",
                 [&] { trmv(context(), Triangle{9}, Op::none, Diagonal::unit, square, two); });
  expect_refusal("diagonal 9 is unknown",
                 [&] { trmv(context(), Triangle::lower, Op::none, Diagonal{9}, square, two); });
  expect_refusal("gemv: x must have size 3, not 2", multiplying(Op::none, 1, two, two));
  expect_refusal("gemv: y must have size 3, not 2", multiplying(Op::transpose, 1, two, two));
  expect_refusal("gemv: y must be float32, not complex64", multiplying(Op::none, 1, three, complex));
  expect_refusal("alpha must be real for float32, not (1,2)", multiplying(Op::none, {1, 2}, three, two));
  expect_refusal("y overlaps a", multiplying(Op::none, 1, three, inside));
  expect_refusal("y overlaps x", multiplying(Op::none, 1, three, {three.storage, 2}));
  expect_refusal("y has stride 0, but needs at least 1",
                 multiplying(Op::none, 1, three, {two.storage, 2, 0}));
  expect_refusal("does not fit in its 2 elements", multiplying(Op::none, 1, three, {two.storage, 2, 2}));
  expect_refusal("op 3 is unknown", multiplying(Op{3}, 1, three, two));

  const auto solving = [&](Banded a) {
    return [=, this] { tbsv(context(), Op::none, Diagonal::unit, a, two); };
  };
  expect_refusal("tbsv: a must have diagonals on one side only", solving({memory, 2, 2, 1, 1}));
  expect_refusal("a cannot have -1 diagonals below", solving({memory, 2, 2, -1, 1}));
  expect_refusal("a has leading dimension 1, but needs 2",
                 solving({memory, 2, 2, 1, 0, Layout::row_major, 1}));
  expect_refusal("does not fit in its 3 elements", solving({memory.slice(0, 3), 2, 2, 1, 0}));
  expect_refusal("a must be square, not 2 x 3", solving({memory, 2, 3, 1, 0}));
  expect_refusal("x overlaps a", solving({memory.slice(6, 4), 2, 2, 1, 0}));
  expect_refusal("spr: a is 2 x 2", [&] { spr(context(), 1, two, {memory.slice(0, 2), 2}); });
  expect_refusal("the limit is 2^31 - 1", [&] { spr(context(), 1, two, {memory, 65536}); });
  expect_refusal("syr2: a overlaps y", [&] { syr2(context(), Triangle::lower, 1, two, inside, square); });
  expect_refusal("syr: a must be float32 or float64, not complex64",
                 [&] { syr(context(), Triangle::lower, 1, complex, matrix_of(complex.storage, 1, 1)); });
}

GRADWIRE_ON_ALL_DEVICES(Level2);

}  // namespace
}  // namespace gradwire::test
