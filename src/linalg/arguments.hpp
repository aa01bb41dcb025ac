#pragma once

#include <optional>

#include "core/fail.hpp"
#include "linalg/engine.hpp"

namespace gradwire::linalg::detail {

/// An argument that lies inside its storage, on the context's device.
class Operand {
 public:
  void require_shape(std::int64_t rows, std::int64_t columns) const;
  void require_size(std::int64_t size) const;  ///< It checks a vector's length.
  void require_square() const;
  void require_apart_from(const Operand& other) const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... why) const {
    fail(ErrorCode::invalid_argument, routine_, ": ", name_, why...);
  }

 private:
  friend class Arguments;
  Operand(const char* routine, const char* name, std::int64_t rows, std::int64_t columns)
      : routine_(routine), name_(name), rows_(rows), columns_(columns) {}

  const char* routine_;
  const char* name_;
  std::int64_t rows_;
  std::int64_t columns_;
  ConstView span_;  // From the first element to the last, padding included.
};

enum class Types : std::uint8_t { real, real_or_complex, gemm_inputs };

/// Whether sizes must fit the int that BLAS and LAPACK count in.
enum class Sizes : std::uint8_t { any, int32 };

/// Checks the arguments of one call. Errors start with the names of the routine and the argument. The first
/// operand has one of `types`, and the others have its type, unless they are given another.
class Arguments {
 public:
  Arguments(Context& context, const char* routine, Types types, Sizes sizes = Sizes::any)
      : engine_(Engine::of(context)),
        device_(context.device()),
        routine_(routine),
        types_(types),
        sizes_(sizes) {}

  Operand check(const char* name, ConstMatrix matrix, std::optional<DType> dtype = {});
  Operand check(const char* name, ConstVector vector, std::optional<DType> dtype = {});
  Operand check(const char* name, ConstBanded matrix);
  Operand check(const char* name, ConstPacked matrix);

  /// Contiguous elements, such as a result or pivots.
  Operand check(const char* name, ConstView view, DType dtype, std::int64_t size);

  /// After the first operand.
  void check(const char* name, Scalar scalar) const;

  /// Refuses a number that was cast to an enum but is past its `last` value.
  template <class Enum>
  void check_choice(const char* name, Enum value, Enum last) const {
    if (value > last) {
      fail(ErrorCode::invalid_argument, routine_, ": ", name, " ", static_cast<int>(value), " is unknown");
    }
  }

  [[nodiscard]] DType dtype() const { return *dtype_; }
  [[nodiscard]] Engine& engine() const { return engine_; }

 private:
  Operand start(const char* name, ConstView storage, std::int64_t rows, std::int64_t columns,
                std::optional<DType> dtype);
  void place(Operand& operand, ConstView storage, Extent extent, std::int64_t leading) const;
  void limit(const Operand& operand, const char* what, std::int64_t size) const;

  Engine& engine_;
  Device device_;
  const char* routine_;
  Types types_;
  Sizes sizes_;
  std::optional<DType> dtype_;
};

}  // namespace gradwire::linalg::detail
