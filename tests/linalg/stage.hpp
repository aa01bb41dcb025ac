#pragma once

#include <array>
#include <functional>
#include <random>

#include "gradwire/linalg.hpp"
#include "support/devices.hpp"

namespace gradwire::test {

using linalg::Layout;
using linalg::Op;
using linalg::Scalar;
using linalg::Triangle;

inline constexpr std::array layouts{Layout::row_major, Layout::column_major};
inline constexpr std::array triangles{Triangle::lower, Triangle::upper};
inline constexpr std::array ops{Op::none, Op::transpose, Op::adjoint};
inline constexpr std::array real_types{DType::float32, DType::float64};
inline constexpr std::array all_types{DType::float32, DType::float64, DType::complex64, DType::complex128};
inline constexpr Scalar nan{std::numeric_limits<double>::quiet_NaN()};

/// Around an input lies NaN, which spoils a result that reads it. Around an output lie numbers, which show a
/// change.
enum class Role : std::uint8_t { input, output };

/// How an operand is stored. It has the diagonals from `below` to `above`.
struct Format {
  enum class Kind : std::uint8_t { dense, banded, packed };
  static constexpr std::int64_t all = 1 << 20;

  Kind kind = Kind::dense;
  Layout layout = Layout::row_major;
  std::int64_t padding = 0;
  std::int64_t below = all;
  std::int64_t above = all;
};

/// A matrix on a Stage. It converts to the view of its format, and a single column also to a vector.
struct Operand {
  std::int64_t rows;
  std::int64_t columns;
  Format format;
  std::int64_t leading = 1;
  std::int64_t offset = 0;
  View storage;

  [[nodiscard]] bool has(std::int64_t i, std::int64_t j) const {
    return i - j <= format.below && j - i <= format.above;
  }
  [[nodiscard]] std::int64_t index(std::int64_t i, std::int64_t j) const;
  [[nodiscard]] Triangle triangle() const { return format.above == 0 ? Triangle::lower : Triangle::upper; }

  [[nodiscard]] linalg::Matrix matrix() const { return {storage, rows, columns, format.layout, leading}; }
  [[nodiscard]] linalg::Vector vector() const { return {storage, rows, leading}; }
  [[nodiscard]] linalg::Packed packed() const { return {storage, rows, triangle(), format.layout}; }
  [[nodiscard]] linalg::Banded banded() const {
    return {storage, rows, columns, format.below, format.above, format.layout, leading};
  }
};

using Element = std::function<Scalar(std::int64_t, std::int64_t)>;

/// A value, and how far from it a result may be.
struct Bounded {
  Scalar value;
  double bound = 0;
};

/// The operands of one call, side by side in device memory, with a model in complex128 on the host. After the
/// call, every element that has no expectation must be as it was.
class Stage {
 public:
  Stage(View memory, DType dtype, Stream stream, std::mt19937& random);

  /// Its parts are random in (-1, 1). It starts at an odd element, or if `aligned`, at a multiple of 16
  /// bytes.
  Operand add(std::int64_t rows, std::int64_t columns, Format format, Role role, bool aligned = false);
  Operand add_vector(std::int64_t size, std::int64_t stride, Role role) {
    return add(size, 1, {.padding = stride - 1}, role);
  }

  /// Rounds to the stage's type.
  void set(const Operand& operand, const Element& element);

  /// Uploads, calls and downloads.
  void run(const std::function<void()>& call);

  /// Zero where the operand has no element.
  [[nodiscard]] Element before(const Operand& operand) const;
  [[nodiscard]] Element after(const Operand& operand) const;

  void expect(const Operand& operand, const std::function<Bounded(std::int64_t, std::int64_t)>& expected);
  /// For a result that the test checks in another way.
  void accept(const Operand& operand);
  [[nodiscard]] testing::AssertionResult is_as_expected() const;

  /// start + alpha * (row i of a) * (column j of b). Each of a term's operations, real or complex, may round
  /// in any order, here and in the routine: the bound is 4 (terms + 2) epsilon of the terms' magnitudes.
  [[nodiscard]] Bounded product(Scalar start, Scalar alpha, const Element& a, const Element& b,
                                std::int64_t i, std::int64_t j, std::int64_t terms) const;

  [[nodiscard]] bool is_complex() const { return dtype_ == DType::complex64 || dtype_ == DType::complex128; }
  [[nodiscard]] bool is_single() const { return dtype_ == DType::float32 || dtype_ == DType::complex64; }
  [[nodiscard]] double epsilon() const { return is_single() ? 0x1p-23 : 0x1p-52; }

  /// The nearest value of the stage's type.
  [[nodiscard]] Scalar rounded(Scalar value) const;

 private:
  [[nodiscard]] Scalar random_value();

  View memory_;
  DType dtype_;
  Stream stream_;
  std::mt19937& random_;
  std::vector<Scalar> before_;
  std::vector<Scalar> after_;
  std::vector<Bounded> expected_;
};

[[nodiscard]] Element applied(Op op, const Element& a);

/// The Hermitian matrix that has a's triangle and the real parts of its diagonal.
[[nodiscard]] Element hermitian(Triangle triangle, const Element& a);

/// For SCOPED_TRACE.
[[nodiscard]] std::string describe(DType dtype, std::initializer_list<std::int64_t> numbers);

class LinalgTest : public DeviceTest {
 protected:
  [[nodiscard]] linalg::Context& context();

  /// It takes over the memory of the one before.
  [[nodiscard]] Stage make_stage(DType dtype);

  /// A buffer that lasts to the end of the test.
  [[nodiscard]] View place(DType dtype, const std::vector<Scalar>& values);
  [[nodiscard]] std::vector<Scalar> values_of(ConstView view);

  /// Expects ErrorCode::invalid_argument.
  static void expect_refusal(const char* text, const std::function<void()>& call);

 private:
  std::optional<linalg::Context> context_;
  Buffer stage_memory_;
  std::vector<Buffer> placed_;
  std::mt19937 random_{1};
};

}  // namespace gradwire::test
