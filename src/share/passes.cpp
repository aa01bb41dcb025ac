#include "share/passes.hpp"

#include <algorithm>

namespace gradwire {
namespace {

/// Its arguments are copies that no store can alias, so that the loop is vectorised.
template <class Step, class T>
void run_on_cpu(const Step step, const Stretch stretch, T* data) {
  native::Word not_finite = 0;
  for (std::int64_t index = 0; index < stretch.elements; ++index) {
    float value = 0;
    if constexpr (Step::reads) {
      const native::Word bits = bits_of(widen(data[index]));
      const native::Word refused = (bits & 0x7FFFFFFFU) >= step.limit_bits ? ~0U : 0U;
      not_finite |= refused;
      value = float_of(bits & ~refused);
    }
    [[maybe_unused]] const float result = step(value, stretch.packed + index, stretch.owed + index);
    if constexpr (Step::writes) data[index] = narrow<T>(result);
  }
  if constexpr (Step::reads) step.verdict->not_finite |= not_finite & 1U;
}

}  // namespace

void run_pass(Device device, const ElementStep& step, std::span<const Stretch> stretches,
              std::span<const View> views, Stream stream) {
  if (device.is_cuda()) {
    gpu::run_pass(device, step, stretches, views, stream);
    return;
  }
  for (const Stretch& stretch : stretches) {
    const View view = stretch.in(views);
    with_gradient_type(view.dtype, [&]<class T>(T /*type*/) {
      std::visit([&](const auto& chosen) { run_on_cpu(chosen, stretch, static_cast<T*>(view.data)); }, step);
    });
  }
}

void run_pass(Device device, const ControlStep& step, Stream stream) {
  if (device.is_cuda()) {
    gpu::run_pass(device, step, stream);
    return;
  }
  std::visit(
      []<class Step>(const Step& chosen) {
        for (int round = 0; round < Step::rounds; ++round) {
          for (int index = 0; index < chosen.count; ++index) chosen(round, index);
        }
      },
      step);
}

void run_pass(Device device, const BlendPass& pass, Stream stream) {
  if (device.is_cuda()) {
    gpu::run_pass(device, pass, stream);
    return;
  }
  for (const BlendChunk& chunk : std::span(pass.chunks, pass.count)) {
    const ResultUse use = pass.uses[chunk.tensor];
    const std::span values(pass.values + chunk.first, chunk.elements);
    const std::span before(pass.before + chunk.first, chunk.elements);
    if (use.next.changes()) {
      std::ranges::transform(values, before, values.begin(),
                             [blend = use.next](float now, float then) { return blend.of(now, then); });
    }
    if (use.saves) std::ranges::copy(values, before.begin());
  }
}

}  // namespace gradwire
