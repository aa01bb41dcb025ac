#include "share/ops/launch.hpp"

#include <algorithm>

namespace gradwire {
namespace {

/// Its arguments are copies that no store can alias, so that the loop is vectorised.
template <class Op, class T>
void run_on_cpu(const Op op, const ViewRange range, T* data) {
  if (is_idle(op)) return;
  native::Word not_finite = 0;
  for (std::int64_t index = 0; index < range.elements; ++index) {
    float value = 0;
    if constexpr (Op::reads) {
      const native::Word bits = bits_of(widen(data[index]));
      const native::Word refused = (bits & 0x7FFFFFFFU) >= op.limit_bits ? ~0U : 0U;
      not_finite |= refused;
      value = float_of(bits & ~refused);
    }
    [[maybe_unused]] const float result = op(value, range.flat + index, range.residual_at + index);
    if constexpr (Op::writes) data[index] = narrow<T>(result);
  }
  if constexpr (Op::reads) op.status->not_finite |= not_finite & 1U;
}

}  // namespace

void launch_op(Device device, const ElementOp& op, std::span<const ViewRange> ranges,
               std::span<const View> views, Stream stream) {
  if (device.is_cuda()) {
    gpu::launch_op(device, op, ranges, views, stream);
    return;
  }
  for (const ViewRange& range : ranges) {
    const View view = range.in(views);
    with_gradient_type(view.dtype, [&]<class T>(T /*type*/) {
      std::visit([&](const auto& chosen) { run_on_cpu(chosen, range, static_cast<T*>(view.data)); }, op);
    });
  }
}

void launch_op(Device device, const ControlOp& op, Stream stream) {
  if (device.is_cuda()) {
    gpu::launch_op(device, op, stream);
    return;
  }
  std::visit(
      []<class Op>(const Op& chosen) {
        for (int sweep = 0; sweep < Op::sweeps; ++sweep) {
          for (int index = 0; index < chosen.count; ++index) chosen(sweep, index);
        }
      },
      op);
}

void launch_op(Device device, const BlendOp& op, Stream stream) {
  if (device.is_cuda()) {
    gpu::launch_op(device, op, stream);
    return;
  }
  for (const BlendChunk& chunk : std::span(op.chunks, op.count)) {
    const ResultUse use = op.use_of(chunk);
    float* values = op.values + chunk.first;
    float* before = op.before + chunk.first;
    if (use.swaps || use.next.changes()) {
      for (int index = 0; index < chunk.elements; ++index) use.apply(values[index], before[index]);
    } else if (use.saves) {
      std::copy_n(values, chunk.elements, before);
    }
  }
}

}  // namespace gradwire
