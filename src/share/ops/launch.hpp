#pragma once

#include <span>

#include "gradwire/view.hpp"
#include "share/ops/control_ops.hpp"
#include "share/ops/element_ops.hpp"

// Runs the operations of this folder on either kind of device, in stream order.
namespace gradwire {

/// Some elements of one of a bucket's views, and where they start among the flat values and the residuals.
struct ViewRange {
  std::size_t view = 0;
  std::int64_t first = 0;
  std::int64_t elements = 0;
  std::int64_t flat = 0;
  std::int64_t residual_at = 0;

  [[nodiscard]] View in(std::span<const View> views) const { return views[view].slice(first, elements); }
};

void launch_op(Device device, const ElementOp& op, std::span<const ViewRange> ranges,
               std::span<const View> views, Stream stream);
void launch_op(Device device, const ControlOp& op, Stream stream);
void launch_op(Device device, const BlendOp& op, Stream stream);

namespace gpu {
/// Loading a kernel at its first launch may wait for the whole device, and so for a peer.
void preload_ops(Device device);
void launch_op(Device device, const ElementOp& op, std::span<const ViewRange> ranges,
               std::span<const View> views, Stream stream);
void launch_op(Device device, const ControlOp& op, Stream stream);
void launch_op(Device device, const BlendOp& op, Stream stream);
}  // namespace gpu

}  // namespace gradwire
