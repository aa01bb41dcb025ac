#include <utility>
#include <variant>

#include "linalg/arguments.hpp"

// BLAS reads a row-major matrix as its transpose, which for a Hermitian one is its conjugate. Where that
// leaves a conjugate without a transpose, the vectors are conjugated instead: conj(a) * x = conj(a *
// conj(x)).
namespace gradwire::linalg {
namespace {

using detail::array_of;
using detail::BlasRoutine;
using detail::Operand;
using detail::Types;

using AnyMatrix = std::variant<ConstMatrix, ConstBanded, ConstPacked>;

struct Routine {
  const char* name;
  BlasRoutine code;
  Types types = Types::real_or_complex;
};

/// One call, from the check of its matrix on.
class Level2 {
 public:
  /// `triangle` is that of a dense matrix.
  Level2(Context& context, Routine routine, const AnyMatrix& a, Triangle triangle = Triangle::lower)
      : arguments_(context, routine.name, routine.types, detail::Sizes::int32),
        matrix_(std::visit([&](auto view) { return arguments_.check("a", view); }, a)),
        call_{.routine = routine.code, .dtype = arguments_.dtype(), .triangle = triangle},
        scope_(arguments_.engine().workspace) {
    std::visit([&](auto view) { describe(view); }, a);
    arguments_.check_choice("triangle", call_.triangle, Triangle::upper);
    call_.m = static_cast<int>(rows_);
    call_.n = static_cast<int>(columns_);
    if (layout_ == Layout::row_major) {
      std::swap(call_.m, call_.n);
      std::swap(call_.below, call_.above);
      call_.triangle = call_.triangle == Triangle::lower ? Triangle::upper : Triangle::lower;
    }
  }

  void general_product(Op op, Scalar alpha, ConstVector x, Scalar beta, Vector y) {
    if (op != Op::none) std::swap(rows_, columns_);
    product(use(op), alpha, x, beta, y);
  }

  void hermitian_product(Scalar alpha, ConstVector x, Scalar beta, Vector y) {
    require_one_triangle();
    product(is_stored_conjugated(), alpha, x, beta, y);
  }

  void triangular(Op op, Diagonal diagonal, Vector x) {
    require_one_triangle();
    arguments_.check_choice("diagonal", diagonal, Diagonal::unit);
    check("x", x, rows_).require_apart_from(matrix_);
    const bool conjugate = use(op);
    if (x.size == 0) return;
    call_.diagonal = diagonal;
    call_.x = array_of(x);
    if (conjugate) conjugate_in_place(x);
    run();
    if (conjugate) conjugate_in_place(x);
  }

  void general_update(Scalar alpha, ConstVector x, ConstVector y, bool conjugate_y) {
    if (!check_update(alpha, x, y)) return;
    call_.alpha = alpha;
    call_.x = input(x, false);
    call_.y = input(y, conjugate_y && detail::is_complex(call_.dtype));
    if (layout_ == Layout::row_major) std::swap(call_.x, call_.y);
    run();
  }

  void hermitian_update(Scalar alpha, ConstVector x, std::optional<ConstVector> y = {}) {
    require_one_triangle();
    if (!check_update(alpha, x, y)) return;
    const bool conjugate = is_stored_conjugated();
    call_.alpha = conjugate ? std::conj(alpha) : alpha;
    call_.x = input(x, conjugate);
    if (y) call_.y = input(*y, conjugate);
    run();
  }

 private:
  void describe(ConstMatrix a) {
    std::tie(rows_, columns_, layout_) = std::tuple(a.rows, a.columns, a.layout);
    call_.a = array_of(a);
  }

  void describe(ConstBanded a) {
    std::tie(rows_, columns_, layout_) = std::tuple(a.rows, a.columns, a.layout);
    call_.a = {a.storage.data, static_cast<int>(a.leading)};
    call_.below = static_cast<int>(a.below);
    call_.above = static_cast<int>(a.above);
    call_.k = call_.below + call_.above;
    call_.triangle = a.above == 0 ? Triangle::lower : Triangle::upper;
  }

  void describe(ConstPacked a) {
    std::tie(rows_, columns_, layout_) = std::tuple(a.order, a.order, a.layout);
    call_.a = {a.storage.data};
    call_.triangle = a.triangle;
  }

  void require_one_triangle() const {
    matrix_.require_square();
    if (call_.below > 0 && call_.above > 0) {
      matrix_.refuse(" must have diagonals on one side only, not both below and above");
    }
  }

  Operand check(const char* name, ConstVector vector, std::int64_t size) {
    const Operand operand = arguments_.check(name, vector);
    operand.require_size(size);
    return operand;
  }

  /// Returns whether there is anything to add.
  bool check_update(Scalar alpha, ConstVector x, std::optional<ConstVector> y) {
    arguments_.check("alpha", alpha);
    matrix_.require_apart_from(check("x", x, rows_));
    if (y) matrix_.require_apart_from(check("y", *y, columns_));
    return rows_ > 0 && columns_ > 0 && alpha != 0.0;
  }

  /// Returns whether the vectors must be conjugated.
  bool use(Op op) {
    arguments_.check_choice("op", op, Op::adjoint);
    const detail::StoredOp stored = detail::stored_op(op, layout_, call_.dtype);
    call_.op = stored.op;
    return stored.conjugate;
  }

  [[nodiscard]] bool is_stored_conjugated() const {
    return layout_ == Layout::row_major && detail::is_complex(call_.dtype);
  }

  void product(bool conjugate, Scalar alpha, ConstVector x, Scalar beta, Vector y) {
    arguments_.check("alpha", alpha);
    arguments_.check("beta", beta);
    const Operand factor = check("x", x, columns_);
    const Operand output = check("y", y, rows_);
    output.require_apart_from(matrix_);
    output.require_apart_from(factor);
    if (x.size == 0 || y.size == 0 || alpha == 0.0) {
      // With an empty x, BLAS would return without scaling y.
      arguments_.engine().scale(matrix_of(y), beta);
      return;
    }
    call_.alpha = conjugate ? std::conj(alpha) : alpha;
    call_.beta = conjugate ? std::conj(beta) : beta;
    call_.x = input(x, conjugate);
    call_.y = array_of(y);
    if (conjugate && beta != 0.0) conjugate_in_place(y);
    run();
    if (conjugate) conjugate_in_place(y);
  }

  detail::Array input(ConstVector vector, bool conjugate) {
    if (!conjugate) return array_of(vector);
    return {arguments_.engine().scratch_copy(scope_, matrix_of(vector), {.conjugate = true}).storage.data};
  }

  void conjugate_in_place(Vector vector) {
    arguments_.engine().copy(matrix_of(vector), matrix_of(vector), {.conjugate = true});
  }

  void run() { arguments_.engine().blas->run(call_); }

  detail::Arguments arguments_;
  Operand matrix_;
  detail::BlasCall call_;
  Workspace::Scope scope_;
  std::int64_t rows_ = 0;  // The matrix's shape, as the vectors see it.
  std::int64_t columns_ = 0;
  Layout layout_ = Layout::row_major;
};

}  // namespace

void gemv(Context& context, Op op, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"gemv", BlasRoutine::gemv}, a).general_product(op, alpha, x, beta, y);
}

void gbmv(Context& context, Op op, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"gbmv", BlasRoutine::gbmv}, a).general_product(op, alpha, x, beta, y);
}

void symv(Context& context, Triangle triangle, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta,
          Vector y) {
  Level2(context, {"symv", BlasRoutine::hemv, Types::real}, a, triangle).hermitian_product(alpha, x, beta, y);
}

void sbmv(Context& context, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"sbmv", BlasRoutine::hbmv, Types::real}, a).hermitian_product(alpha, x, beta, y);
}

void spmv(Context& context, Scalar alpha, ConstPacked a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"spmv", BlasRoutine::hpmv, Types::real}, a).hermitian_product(alpha, x, beta, y);
}

void hemv(Context& context, Triangle triangle, Scalar alpha, ConstMatrix a, ConstVector x, Scalar beta,
          Vector y) {
  Level2(context, {"hemv", BlasRoutine::hemv}, a, triangle).hermitian_product(alpha, x, beta, y);
}

void hbmv(Context& context, Scalar alpha, ConstBanded a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"hbmv", BlasRoutine::hbmv}, a).hermitian_product(alpha, x, beta, y);
}

void hpmv(Context& context, Scalar alpha, ConstPacked a, ConstVector x, Scalar beta, Vector y) {
  Level2(context, {"hpmv", BlasRoutine::hpmv}, a).hermitian_product(alpha, x, beta, y);
}

void trmv(Context& context, Triangle triangle, Op op, Diagonal diagonal, ConstMatrix a, Vector x) {
  Level2(context, {"trmv", BlasRoutine::trmv}, a, triangle).triangular(op, diagonal, x);
}

void tbmv(Context& context, Op op, Diagonal diagonal, ConstBanded a, Vector x) {
  Level2(context, {"tbmv", BlasRoutine::tbmv}, a).triangular(op, diagonal, x);
}

void tpmv(Context& context, Op op, Diagonal diagonal, ConstPacked a, Vector x) {
  Level2(context, {"tpmv", BlasRoutine::tpmv}, a).triangular(op, diagonal, x);
}

void trsv(Context& context, Triangle triangle, Op op, Diagonal diagonal, ConstMatrix a, Vector x) {
  Level2(context, {"trsv", BlasRoutine::trsv}, a, triangle).triangular(op, diagonal, x);
}

void tbsv(Context& context, Op op, Diagonal diagonal, ConstBanded a, Vector x) {
  Level2(context, {"tbsv", BlasRoutine::tbsv}, a).triangular(op, diagonal, x);
}

void tpsv(Context& context, Op op, Diagonal diagonal, ConstPacked a, Vector x) {
  Level2(context, {"tpsv", BlasRoutine::tpsv}, a).triangular(op, diagonal, x);
}

void ger(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a) {
  Level2(context, {"ger", BlasRoutine::geru, Types::real}, a).general_update(alpha, x, y, false);
}

void geru(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a) {
  Level2(context, {"geru", BlasRoutine::geru}, a).general_update(alpha, x, y, false);
}

void gerc(Context& context, Scalar alpha, ConstVector x, ConstVector y, Matrix a) {
  Level2(context, {"gerc", BlasRoutine::geru}, a).general_update(alpha, x, y, true);
}

void syr(Context& context, Triangle triangle, double alpha, ConstVector x, Matrix a) {
  Level2(context, {"syr", BlasRoutine::her, Types::real}, a, triangle).hermitian_update(alpha, x);
}

void spr(Context& context, double alpha, ConstVector x, Packed a) {
  Level2(context, {"spr", BlasRoutine::hpr, Types::real}, a).hermitian_update(alpha, x);
}

void her(Context& context, Triangle triangle, double alpha, ConstVector x, Matrix a) {
  Level2(context, {"her", BlasRoutine::her}, a, triangle).hermitian_update(alpha, x);
}

void hpr(Context& context, double alpha, ConstVector x, Packed a) {
  Level2(context, {"hpr", BlasRoutine::hpr}, a).hermitian_update(alpha, x);
}

void syr2(Context& context, Triangle triangle, Scalar alpha, ConstVector x, ConstVector y, Matrix a) {
  Level2(context, {"syr2", BlasRoutine::her2, Types::real}, a, triangle).hermitian_update(alpha, x, y);
}

void spr2(Context& context, Scalar alpha, ConstVector x, ConstVector y, Packed a) {
  Level2(context, {"spr2", BlasRoutine::hpr2, Types::real}, a).hermitian_update(alpha, x, y);
}

void her2(Context& context, Triangle triangle, Scalar alpha, ConstVector x, ConstVector y, Matrix a) {
  Level2(context, {"her2", BlasRoutine::her2}, a, triangle).hermitian_update(alpha, x, y);
}

void hpr2(Context& context, Scalar alpha, ConstVector x, ConstVector y, Packed a) {
  Level2(context, {"hpr2", BlasRoutine::hpr2}, a).hermitian_update(alpha, x, y);
}

}  // namespace gradwire::linalg
