#include "linalg/engine.hpp"

#include <array>
#include <initializer_list>
#include <utility>

#include "core/fail.hpp"
#include "memory/records.hpp"

namespace gradwire::linalg {

Context::Context(Device device, Stream stream) : device_(device), stream_(stream) {
  require_available(device);
  engine_ = std::make_unique<detail::Engine>(device, stream);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

namespace detail {
namespace {

WorkspaceOptions growing() { return {.spill = WorkspaceOptions::Spill::reallocate}; }

/// Turns the operands, whose lines are rows, so that lines follow the memory of `leader`. If `join`, lines
/// become one where no operand has a gap between them.
Extent arrange(ConstMatrix leader, std::initializer_list<Lines*> operands, bool join) {
  Extent extent{leader.rows, leader.columns};
  if (leader.columns == 1 || (leader.rows > 1 && leader.layout == Layout::column_major)) {
    std::swap(extent.lines, extent.length);
    for (Lines* operand : operands) std::swap(operand->line_stride, operand->step);
  }
  for (const Lines* operand : operands) join = join && operand->line_stride == extent.length * operand->step;
  return join ? Extent{1, extent.lines * extent.length} : extent;
}

}  // namespace

Lines rows_of(ConstMatrix matrix) {
  const bool by_rows = matrix.layout == Layout::row_major;
  const std::int64_t row_stride = by_rows ? matrix.leading : 1;
  const std::int64_t column_stride = by_rows ? 1 : matrix.leading;
  return {matrix.storage.data, matrix.rows > 1 ? row_stride : 0, matrix.columns > 1 ? column_stride : 0};
}

Engine::Engine(Device device, Stream stream)
    : workspace(device, growing(), stream),
      host_workspace(Device::cpu(), growing(), nullptr),
      blas(device.is_cuda() ? make_cuda_blas(device, stream) : make_cpu_blas()),
      solver(device.is_cuda() ? make_cuda_solver(device, stream) : make_cpu_solver()),
      kernels(device.is_cuda() ? make_cuda_kernels(device, stream) : make_cpu_kernels()),
      answer_(Buffer::on_host(device, DType::int64, 1)) {}

Engine& Engine::of(Context& context) {
  if (!context.engine_) fail(ErrorCode::invalid_argument, "the context was moved from");
  return *context.engine_;
}

void Engine::map(MapCall call, ConstMatrix a, ConstMatrix b, Matrix out) {
  if (out.rows == 0 || out.columns == 0) return;
  call.dtype = out.storage.dtype;
  call.a = rows_of(a);
  call.b = rows_of(b);
  call.out = rows_of(out);
  call.extent = arrange(out, {&call.a, &call.b, &call.out}, !call.copying.hermitian);
  kernels->map(call);
}

void Engine::fold(FoldCall call, ConstMatrix a, View result) {
  call.dtype = a.storage.dtype;
  call.result = result;
  if (a.rows > 0 && a.columns > 0) {
    call.a = rows_of(a);
    call.extent = arrange(a, {&call.a}, true);
  }
  kernels->fold(call, workspace);
}

void Engine::copy(ConstMatrix a, Matrix out, Copying copying) {
  map({.kind = MapCall::Kind::copy, .copying = copying}, a, {}, out);
}

void Engine::fill(Matrix out, Scalar value) {
  map({.kind = MapCall::Kind::copy, .scalar = value}, {}, {}, out);
}

Matrix Engine::scratch_copy(Workspace::Scope& scope, ConstMatrix a, Copying copying) {
  const View storage = scope.allocate(a.storage.dtype, a.rows * a.columns).view();
  const Matrix result = matrix_of(storage, a.rows, a.columns, Layout::column_major);
  copy(a, result, copying);
  return result;
}

void Engine::scale(Matrix out, Scalar factor) {
  if (factor == 0.0) {
    fill(out, 0);
  } else if (factor != 1.0) {
    map({.kind = MapCall::Kind::copy, .copying = {.scale = true}, .scalar = factor}, out, {}, out);
  }
}

Scalar Engine::read(ConstView element) const {
  const auto parts_as = [&](auto part) {
    std::array<decltype(part), 2> parts{};
    copy_to_host(element, {parts.data(), 1, element.dtype, Device::cpu()}, workspace.stream());
    return Scalar(parts[0], parts[1]);
  };
  return real_type_of(element.dtype) == DType::float32 ? parts_as(float{}) : parts_as(double{});
}

}  // namespace detail
}  // namespace gradwire::linalg
