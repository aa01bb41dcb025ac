#pragma once

#include "linalg/backend.hpp"

namespace gradwire::linalg::detail {

/// What a Context owns, and the steps that routines share. Nothing here checks its arguments.
class Engine {
 public:
  Engine(Device device, Stream stream);

  [[nodiscard]] static Engine& of(Context& context);

  /// Completes `call` with the operands and runs it. An input without storage is the call's scalar.
  void map(MapCall call, ConstMatrix a, ConstMatrix b, Matrix out);
  void fold(FoldCall call, ConstMatrix a, View result);

  void copy(ConstMatrix a, Matrix out, Copying copying = {});
  void fill(Matrix out, Scalar value);

  /// A column-major copy without padding, in `scope`.
  [[nodiscard]] Matrix scratch_copy(Workspace::Scope& scope, ConstMatrix a, Copying copying = {});

  /// out *= factor. A factor of 0 clears NaN too.
  void scale(Matrix out, Scalar factor);

  /// Waits for one real or complex element.
  [[nodiscard]] Scalar read(ConstView element) const;

  /// One T in host memory, which a kernel can write without a copy after it.
  template <class T>
  [[nodiscard]] View answer() const {
    return view_of(static_cast<T*>(answer_.view().data), 1, workspace.device());
  }
  template <class T>
  [[nodiscard]] T wait_for_answer() const {
    synchronize(workspace.device(), workspace.stream());
    return *answer<T>().template as<T>();
  }

  Workspace workspace;
  Workspace host_workspace;
  std::unique_ptr<Blas> blas;
  std::unique_ptr<Solver> solver;
  std::unique_ptr<Kernels> kernels;

 private:
  Buffer answer_;
};

/// Lines are rows. A single row or column gets a stride of 0, so that it can be repeated.
[[nodiscard]] Lines rows_of(ConstMatrix matrix);

[[nodiscard]] inline Array array_of(ConstMatrix matrix) {
  return {matrix.storage.data, static_cast<int>(matrix.leading)};
}

[[nodiscard]] inline Array array_of(ConstVector vector) {
  return {vector.storage.data, static_cast<int>(vector.stride)};
}

/// How BLAS gets op(a) from a's memory, which it reads by columns.
struct StoredOp {
  Op op;
  bool conjugate;  ///< It needs the conjugate without the transpose, which BLAS does not have.
};

[[nodiscard]] inline StoredOp stored_op(Op op, Layout layout, DType dtype) {
  if (op == Op::adjoint && !is_complex(dtype)) op = Op::transpose;
  if (layout == Layout::column_major) return {op, false};
  return {op == Op::none ? Op::transpose : Op::none, op == Op::adjoint};
}

}  // namespace gradwire::linalg::detail
