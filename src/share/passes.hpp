#pragma once

#include <span>

#include "gradwire/view.hpp"
#include "share/control_steps.hpp"
#include "share/element_steps.hpp"

// Runs steps on either kind of device, in stream order.
namespace gradwire {

/// Some elements of one of a bucket's views, and where they start among the packed values and the residuals.
struct Stretch {
  std::size_t view = 0;
  std::int64_t first = 0;
  std::int64_t elements = 0;
  std::int64_t packed = 0;
  std::int64_t owed = 0;

  [[nodiscard]] View in(std::span<const View> views) const { return views[view].slice(first, elements); }
};

void run_pass(Device device, const ElementStep& step, std::span<const Stretch> stretches,
              std::span<const View> views, Stream stream);
void run_pass(Device device, const ControlStep& step, Stream stream);
void run_pass(Device device, const BlendPass& pass, Stream stream);

namespace gpu {
/// Loading a kernel at its first launch may wait for the whole device, and so for a peer.
void preload_passes(Device device);
void run_pass(Device device, const ElementStep& step, std::span<const Stretch> stretches,
              std::span<const View> views, Stream stream);
void run_pass(Device device, const ControlStep& step, Stream stream);
void run_pass(Device device, const BlendPass& pass, Stream stream);
}  // namespace gpu

}  // namespace gradwire
