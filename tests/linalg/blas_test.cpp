#include "linalg/stage.hpp"

namespace gradwire::test {
namespace {

using namespace linalg;  // NOLINT(google-build-using-namespace): the test calls all of it.
using Values = std::vector<Scalar>;

struct Shape {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::int64_t padding;
};

class Blas : public LinalgTest {
 protected:
  /// The bits of `mix` choose the layouts.
  void expect_gemm(DType dtype, Shape shape, std::size_t mix, Op op_a, Op op_b) {
    SCOPED_TRACE(describe(dtype, {shape.m, shape.n, shape.k, static_cast<int>(mix), static_cast<int>(op_a),
                                  static_cast<int>(op_b)}));
    Stage stage = make_stage(dtype);
    const auto add = [&](std::int64_t rows, std::int64_t columns, Op op, int bit, Role role) {
      if (op != Op::none) std::swap(rows, columns);
      return stage.add(rows, columns, {.layout = layouts[(mix >> bit) % 2], .padding = shape.padding}, role);
    };
    const Operand a = add(shape.m, shape.k, op_a, 0, Role::input);
    const Operand b = add(shape.k, shape.n, op_b, 1, Role::input);
    const Operand c = add(shape.m, shape.n, Op::none, 2, Role::output);
    const Scalar alpha = stage.rounded({0.75, -0.375});
    const Scalar beta = stage.rounded({-0.5, 1.25});
    stage.run([&] { gemm(context(), op_a, op_b, alpha, a.matrix(), b.matrix(), beta, c.matrix()); });
    const Element left = applied(op_a, stage.before(a));
    const Element right = applied(op_b, stage.before(b));
    const Element start = stage.before(c);
    stage.expect(c, [&](auto i, auto j) {
      return stage.product(beta * start(i, j), alpha, left, right, i, j, shape.k);
    });
    EXPECT_TRUE(stage.is_as_expected());
  }

  void expect_level1(DType dtype, std::int64_t size, std::int64_t x_stride, std::int64_t y_stride) {
    SCOPED_TRACE(describe(dtype, {size, x_stride, y_stride}));
    Stage stage = make_stage(dtype);
    const Operand x = stage.add_vector(size, x_stride, Role::input);
    const Operand y = stage.add_vector(size, y_stride, Role::output);
    const Operand z = stage.add_vector(size, y_stride, Role::output);
    const Operand dots = stage.add_vector(2, 1, Role::output);
    const Scalar alpha = stage.rounded({0.75, -0.375});
    std::array<Scalar, 3> returned;
    stage.run([&] {
      returned = {dot(context(), x.vector(), y.vector()), dotu(context(), x.vector(), y.vector()),
                  nrm2(context(), x.vector())};
      dot(context(), x.vector(), y.vector(), dots.storage.slice(0, 1));
      dotu(context(), x.vector(), y.vector(), dots.storage.slice(1, 1));
      axpy(context(), alpha, x.vector(), y.vector());
      scal(context(), alpha, z.vector());
    });
    const auto inner = [&](Op op, const Operand& other) {
      return stage.product(0, 1, applied(op, stage.before(x)), stage.before(other), 0, 0, size);
    };
    const std::array sums{inner(Op::adjoint, y), inner(Op::transpose, y), inner(Op::adjoint, x)};
    returned[2] *= returned[2];
    for (std::size_t i = 0; i < sums.size(); ++i)
      EXPECT_LE(std::abs(returned[i] - sums[i].value), sums[i].bound) << i;
    const Element one = [](auto, auto) { return 1; };
    stage.expect(dots, [&](auto i, auto) { return sums[i]; });
    stage.expect(y, [&](auto i, auto) {
      return stage.product(stage.before(y)(i, 0), alpha, stage.before(x), one, i, 0, 1);
    });
    stage.expect(z, [&](auto i, auto) { return stage.product(0, alpha, stage.before(z), one, i, 0, 1); });
    EXPECT_TRUE(stage.is_as_expected());
  }
};

TEST_P(Blas, Level1) {
  for (const DType dtype : all_types) {
    for (const std::int64_t size : {0, 1, 7, 300}) {
      expect_level1(dtype, size, 1, 1);
      expect_level1(dtype, size, 2, 3);
    }
  }
}

TEST_P(Blas, Nrm2DoesNotOverflowOnTheWayAndIsReal) {
  const Vector x = vector_of(place(DType::complex64, {{0x3p100, 0}, {0, 0x4p100}}));
  const View result = place(DType::float32, {0});
  nrm2(context(), x, result);
  EXPECT_NEAR(values_of(result)[0].real(), 0x5p100, 0x5p80);
  expect_refusal("nrm2: result must be float32, not complex64",
                 [&] { nrm2(context(), x, x.storage.slice(0, 1)); });
}

TEST_P(Blas, GemmInEveryMixOfLayoutsAndOps) {
  for (const DType dtype : all_types) {
    for (std::size_t mix = 0; mix < 8; ++mix) {
      for (const Op op_a : ops) {
        for (const Op op_b : ops) expect_gemm(dtype, {2, 3, 4, 1}, mix, op_a, op_b);
      }
      for (const Shape shape :
           {Shape{1, 1, 1, 0}, {1, 7, 5, 0}, {19, 33, 66, 3}, {0, 3, 2, 0}, {3, 0, 2, 1}, {3, 2, 0, 1}}) {
        expect_gemm(dtype, shape, mix, Op::none, Op::adjoint);
      }
    }
  }
}

// The products are whole numbers that a 16-bit sum would round, and a float32 one holds.
TEST_P(Blas, GemmAdds16BitInputsInFloat32) {
  constexpr std::int64_t leading = 72;
  Values entries(leading * leading);
  for (std::size_t i = 0; i < entries.size(); ++i) entries[i] = static_cast<double>((i * i) % 251) - 100;
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const View inputs = place(dtype, entries);
    for (std::size_t mix = 0; mix < 8; ++mix) {
      const Operand a{5, 67, {.layout = layouts[mix % 2]}, leading, 0, inputs};
      const Operand b{67, 3, {.layout = layouts[mix / 2 % 2]}, leading, 1, inputs.slice(1, inputs.size - 1)};
      Stage stage = make_stage(DType::float32);
      const Operand c = stage.add(5, 3, {.layout = layouts[mix / 4], .padding = 2}, Role::output);
      stage.set(c, [](auto i, auto j) { return i - j; });
      stage.run([&] { gemm(context(), 2, a.matrix(), b.matrix(), 3, c.matrix()); });
      const Element left = [&](auto i, auto j) { return entries[a.index(i, j)]; };
      const Element right = [&](auto i, auto j) { return entries[b.index(i, j)]; };
      stage.expect(c, [&](auto i, auto j) {
        return Bounded{stage.product(3 * (i - j), 2, left, right, i, j, 67).value};
      });
      EXPECT_TRUE(stage.is_as_expected()) << describe(dtype, {static_cast<int>(mix)});
    }
  }
}

TEST_P(Blas, WhatZeroMultipliesIsNotRead) {
  const View ones = place(DType::float32, Values(6, 1));
  const Matrix nans = matrix_of(place(DType::float32, Values(4, nan)), 2, 2);
  const Matrix c = matrix_of(place(DType::float32, Values(4)), 2, 2);
  for (const std::int64_t k : {0, 3}) {
    linalg::copy(context(), nans, c);
    gemm(context(), 1, matrix_of(ones, 2, k), matrix_of(ones, k, 2), 0, c);
    EXPECT_EQ(values_of(c.storage), Values(4, k));
  }
  gemm(context(), 0, nans, nans, 2, c);
  axpy(context(), 0, nans.row(0), c.row(0));
  ger(context(), 0, nans.row(0), nans.row(0), c);
  EXPECT_EQ(values_of(c.storage), Values(4, 6));
  scal(context(), 0, vector_of(nans.storage));
  EXPECT_EQ(values_of(nans.storage), Values(4, 0));
}

TEST_P(Blas, GemmKeepsTheBitsThatTf32WouldDrop) {
  constexpr std::int64_t n = 512;
  const std::vector<float> values(n * n, 1 + 0x1p-20F);
  std::vector<float> identity(n * n);
  for (std::int64_t i = 0; i < n; ++i) identity[(i * n) + i] = 1;
  const Buffer a = upload(values, device());
  const Buffer b = upload(identity, device());
  const Buffer c(device(), DType::float32, n * n);
  gemm(context(), 1, matrix_of(a.view(), n, n), matrix_of(b.view(), n, n), 0, matrix_of(c.view(), n, n));
  EXPECT_TRUE(download(c.view(), stream()) == values);
}

TEST_P(Blas, BadArgumentsAreNamed) {
  const View memory = place(DType::float32, Values(16));
  const Matrix a = matrix_of(memory.slice(0, 6), 2, 3);
  const Matrix b = matrix_of(memory.slice(6, 6), 3, 2);
  const Matrix c = matrix_of(memory.slice(12, 4), 2, 2);
  const auto refuses = [&](Matrix x, Matrix y, Matrix z, const char* text) {
    expect_refusal(text, [&] { gemm(context(), 1, x, y, 0, z); });
  };
  const auto with = [](Matrix matrix, void* data, DType dtype, Device place) {
    matrix.storage = {data, matrix.storage.size, dtype, place};
    return matrix;
  };
  refuses(a, a, c, "gemm: b must be 3 x 3, not 2 x 3");
  refuses(a, b, matrix_of(c.storage, 1, 2), "c must be 2 x 2, not 1 x 2");
  refuses(a, b, matrix_of(a.storage, 2, 2), "c overlaps a");
  refuses(matrix_of(c.storage, 2, 2), c, c, "c overlaps a");
  refuses(a, b, matrix_of(memory.slice(11, 4), 2, 2), "c overlaps b");
  refuses(matrix_of(a.storage.as_bytes(), 2, 3), b, c, "complex64 or complex128, not uint8");
  refuses(a, with(b, b.storage.data, DType::float64, device()), c, "b must be float32, not float64");
  refuses(matrix_of(a.storage, -2, 3), b, c, "a cannot be -2 x 3");
  refuses({a.storage, 2, 3, Layout::row_major, 2}, b, c, "a has leading dimension 2, but needs 3");
  refuses({a.storage, 2, 3, Layout::row_major, 4}, b, c, "does not fit in its 6 elements");
  refuses({a.storage, 2, 3, Layout::row_major, INT64_MAX}, b, c, "does not fit");
  refuses({a.storage, 1, 3, Layout::row_major, INT64_MAX}, b, matrix_of(c.storage, 1, 2), "2^31");
  refuses(a, with(b, nullptr, DType::float32, device()), c, "b is null");
  refuses(a, with(b, b.storage.as_bytes().slice(1, 1).data, DType::float32, device()), c,
          "b is not aligned to 4");
  refuses(a, with(b, b.storage.data, DType::float32, Device::cuda(9)), c,
          "b is on cuda:9, but the context is on");
  expect_refusal("axpy: y must have size 3, not 2", [&] { axpy(context(), 1, a.row(0), c.row(0)); });
  expect_refusal("axpy: y overlaps x", [&] { axpy(context(), 1, a.column(0), a.column(1)); });
  expect_refusal("dot: result must have size 1, not 4",
                 [&] { dot(context(), a.row(0), a.row(0), c.storage); });
  expect_refusal("dot: result overlaps y", [&] { dot(context(), a.row(1), a.row(0), memory.slice(0, 1)); });
}

GRADWIRE_ON_ALL_DEVICES(Blas);

}  // namespace
}  // namespace gradwire::test
