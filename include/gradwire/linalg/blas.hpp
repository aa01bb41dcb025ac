#pragma once

#include "gradwire/linalg/context.hpp"

#pragma GCC visibility push(default)

// BLAS in float32, float64, complex64 and complex128, in any mix of layouts. Sizes and leading dimensions are
// below 2^31, as is the span of a vector or a packed matrix. What an alpha or beta of 0 multiplies is not
// read.
namespace gradwire::linalg {

/// A unit diagonal is all ones, and is not read.
enum class Diagonal : std::uint8_t { stored, unit };

/// y += alpha * x.
void axpy(Context& context, Scalar alpha, ConstVector x, Vector y);

/// x *= alpha.
void scal(Context& context, Scalar alpha, Vector x);

/// The sum of conj(x[i]) * y[i]; dotu leaves out the conjugation. `result` is one element of their type.
void dot(Context& context, ConstVector x, ConstVector y, View result);
void dotu(Context& context, ConstVector x, ConstVector y, View result);
[[nodiscard]] Scalar dot(Context& context, ConstVector x, ConstVector y);
[[nodiscard]] Scalar dotu(Context& context, ConstVector x, ConstVector y);

/// The Euclidean norm. `result` is one real element of x's precision.
void nrm2(Context& context, ConstVector x, View result);
[[nodiscard]] double nrm2(Context& context, ConstVector x);

/// y = alpha * op(a) * x + beta * y.
void gemv(Context& context, Op op, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta, Vector y);
void gbmv(Context& context, Op op, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y);

// The routines for symmetric, Hermitian and triangular matrices touch one triangle. Of a Banded, that is the
// one that it has: `below` or `above` must be 0. Symmetric matrices are real. Hermitian ones may be of any
// type, and their diagonal must be real.

/// y = alpha * a * x + beta * y, for a symmetric a.
void symv(Context& context, Triangle triangle, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta,
          Vector y);
void sbmv(Context& context, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y);
void spmv(Context& context, Scalar alpha, ConstPacked a, ConstVector x, Scalar beta, Vector y);

/// y = alpha * a * x + beta * y, for a Hermitian a.
void hemv(Context& context, Triangle triangle, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta,
          Vector y);
void hbmv(Context& context, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y);
void hpmv(Context& context, Scalar alpha, ConstPacked a, ConstVector x, Scalar beta, Vector y);

/// x = op(a) * x, for a triangular a.
void trmv(Context& context, Triangle triangle, Op op, Diagonal diagonal, ConstMatrix a, Vector x);
void tbmv(Context& context, Op op, Diagonal diagonal, ConstBanded a, Vector x);
void tpmv(Context& context, Op op, Diagonal diagonal, ConstPacked a, Vector x);

/// x = op(a)^-1 * x, for a triangular a. A zero on the diagonal gives inf or NaN, and no error.
void trsv(Context& context, Triangle triangle, Op op, Diagonal diagonal, ConstMatrix a, Vector x);
void tbsv(Context& context, Op op, Diagonal diagonal, ConstBanded a, Vector x);
void tpsv(Context& context, Op op, Diagonal diagonal, ConstPacked a, Vector x);

/// a += alpha * x * y^T. ger is for real types, and gerc takes y^H.
void ger(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a);
void geru(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a);
void gerc(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a);

/// a += alpha * x * x^T, for a symmetric a.
void syr(Context& context, Triangle triangle, double alpha, ConstVector x, Matrix a);
void spr(Context& context, double alpha, ConstVector x, Packed a);

/// a += alpha * x * x^H, for a Hermitian a.
void her(Context& context, Triangle triangle, double alpha, ConstVector x, Matrix a);
void hpr(Context& context, double alpha, ConstVector x, Packed a);

/// a += alpha * (x * y^T + y * x^T), for a symmetric a.
void syr2(Context& context, Triangle triangle, Scalar alpha, ConstVector x, ConstVector y, Matrix a);
void spr2(Context& context, Scalar alpha, ConstVector x, ConstVector y, Packed a);

/// a += alpha * x * y^H + conj(alpha) * y * x^H, for a Hermitian a.
void her2(Context& context, Triangle triangle, Scalar alpha, ConstVector x, ConstVector y, Matrix a);
void hpr2(Context& context, Scalar alpha, ConstVector x, ConstVector y, Packed a);

/// c = alpha * op_a(a) * op_b(b) + beta * c, in the full precision of c (no TF32). With a float32 c, a and b
/// may also both be float16 or both be bfloat16.
void gemm(Context& context, Op op_a, Op op_b, Scalar alpha, ConstMatrix a, ConstMatrix b, Scalar beta,
          Matrix c);

inline void gemm(Context& context, Scalar alpha, ConstMatrix a, ConstMatrix b, Scalar beta, Matrix c) {
  gemm(context, Op::none, Op::none, alpha, a, b, beta, c);
}

}  // namespace gradwire::linalg

#pragma GCC visibility pop
