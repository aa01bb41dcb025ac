#include "share/plan/coded_tensors.hpp"

#include <algorithm>
#include <cmath>

#include "encode/layout.hpp"
#include "share/shaping/geometry.hpp"

namespace gradwire {
namespace {

/// Under this budget a side would get too few bits to be of use.
constexpr double min_shaped_bits = 0.1;
constexpr double max_side_bits = 12;
/// A dead zone trades noise for lag. What changes quickly lies along the directions, and bears less lag. An
/// adaptive optimizer remembers the noise of the first steps for long, while a long run suffers more from
/// lag.
constexpr native::DeadZone remainder_dead_zone{.first = 0.8F, .settled = 0.7F};

float between(float from, float to, double share) {
  return from + ((to - from) * static_cast<float>(std::clamp(share, 0.0, 1.0)));
}

/// The most of a tensor's `bits` that its side may take. Under 0.5 bit a fine-tune gains most from a finer
/// side. At higher budgets an embedding table needs those bits for its remainder.
double max_side_share(double bits) { return between(0.5F, 0.375F, (bits - 0.25) / 0.25); }

/// The bits for each element of a side that is `ratio` times as long as its tensor. They give it about the
/// remainder's step size. Only square roots occur, because they round
/// alike on all machines.
double side_bits(double bits, double ratio) {
  const double wanted = 1.4 * std::sqrt(bits / std::sqrt(ratio));
  return std::min({std::max(wanted, bits), max_side_bits, max_side_share(bits) * bits / ratio});
}

/// A dead zone fades from 1 bit to 4, where little noise is left for it to take out. It settles only where
/// the side is short enough to get several times the budget, since a narrow one is noisy at few bits.
native::DeadZone fitted(native::DeadZone zone, double bits, double ratio) {
  const auto faded = [&](float width) { return between(native::nearest_dead_zone, width, (4 - bits) / 3); };
  return {faded(zone.first), faded(between(zone.first, zone.settled, (0.3 - ratio) / 0.1))};
}

/// A run from scratch never makes up for a side's lag in its first steps. So only a side with few `bits` of
/// its own begins with a dead zone.
native::DeadZone side_dead_zone(double bits) {
  return {.first = between(0.65F, native::nearest_dead_zone, (bits - 1.2) / 0.5)};
}

}  // namespace

bool may_shape(const SharerOptions& options) {
  const SharerOptions usual;
  return options.shaping && (options.rollback || options.loss_scale) && !options.nd4j &&
         options.exchange != Exchange::dense && options.exchange != Exchange::reduce_scatter &&
         options.guard == usual.guard && options.rounding == usual.rounding && options.decay == usual.decay &&
         options.step_size == usual.step_size;
}

SharerOptions as_planned(SharerOptions options) {
  if (options.bits == dense_bits) options.bits = 1;
  if (options.bits == auto_bits) options.bits = std::clamp(options.least_bits, min_shaped_bits, 1.0);
  return options;
}

bool wants_shaping(const SharerOptions& options) {
  return may_shape(options) && as_planned(options).bits >= min_shaped_bits;
}

std::vector<CodedTensor> coded_tensors(std::span<const TensorSpec> tensors, double bits, bool shaped,
                                       std::span<const double> own_bits) {
  std::vector<CodedTensor> coded((shaped ? 2 : 1) * tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const TensorSpec& tensor = tensors[index];
    const double own = own_bits.empty() ? bits : own_bits[index];
    const bool is_dense = own == dense_bits;
    CodedTensor& remainder = coded[index] = {.name = tensor.name,
                                             .elements = tensor.elements,
                                             .dtype = tensor.dtype,
                                             .share = is_dense ? 0 : own / bits,
                                             .is_dense = is_dense};
    if (!shaped) continue;
    const shaping::Geometry geometry(tensor);
    CodedTensor& side = coded[tensors.size() + index] = {.name = tensor.name,
                                                         .elements = geometry.side_elements(),
                                                         .share = remainder.share,
                                                         .is_side = true,
                                                         .is_dense = is_dense};
    if (is_dense || !geometry.has_side()) continue;
    const auto elements = static_cast<double>(tensor.elements);
    const double ratio = static_cast<double>(side.elements) / elements;
    side.share = side_bits(own, ratio) / bits;
    // The remainder pays for the side's whole slot, which may be raw or have the least capacity.
    const auto taken = static_cast<double>(32 * native::slot_words(side.elements, bits * side.share));
    remainder.share *= std::max(1 - (taken / (own * elements)), 0.0);
    if (geometry.is_matrix()) {
      remainder.dead_zone = fitted(remainder_dead_zone, own, ratio);
      side.dead_zone = fitted(side_dead_zone(side_bits(own, ratio)), own, ratio);
    }
  }
  return coded;
}

}  // namespace gradwire
