#include "encode/nd4j/reference.hpp"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

namespace gradwire::nd4j::test {
namespace {

double add(DType dtype, double value, double addend) {
  if (dtype == DType::float64) return value + addend;
  return nearest(dtype, static_cast<float>(value) + static_cast<float>(addend));
}

float threshold_for(const Reals& values, const EncodeOptions& options) {
  if (!options.relative) return static_cast<float>(options.threshold);
  double peak = 0;
  for (const double value : values) peak = std::isfinite(value) ? std::max(peak, std::fabs(value)) : peak;
  const auto threshold = static_cast<float>(std::min<double>(peak * (1 - *options.relative), FLT_MAX));
  return std::max(threshold > peak ? std::nextafter(threshold, 0.0F) : threshold, FLT_MIN);
}

void set_bit(Message& message, int index, int half) {
  message[4 + (index / 16)] |= static_cast<std::int32_t>(1U << ((index % 16) + (16 * half)));
}

bool has_bit(const Message& message, int index, int half) {
  return ((message[4 + (index / 16)] >> ((index % 16) + (16 * half))) & 1) != 0;
}

}  // namespace

double nearest(DType dtype, double value) {
  if (dtype == DType::float64) return value;
  value = static_cast<float>(value);
  if (dtype == DType::float32 || value == 0 || !std::isfinite(value)) return value;
  const bool brain = dtype == DType::bfloat16;
  const double unit = std::ldexp(1.0, std::max(std::ilogb(value), brain ? -126 : -14) - (brain ? 7 : 10));
  value = std::nearbyint(value / unit) * unit;
  return std::fabs(value) >= (brain ? 0x1p128 : 0x1p16) ? value * INFINITY : value;
}

std::vector<std::uint64_t> exact(const Reals& values) {
  std::vector<std::uint64_t> bits;
  bits.reserve(values.size());
  for (const double value : values)
    bits.push_back(std::isnan(value) ? ~0ULL : std::bit_cast<std::uint64_t>(value));
  return bits;
}

Encoded reference_encode(DType dtype, Reals values, const Reals& gradient, const EncodeOptions& options) {
  for (std::size_t index = 0; index < gradient.size(); ++index) {
    values[index] = add(dtype, values[index], gradient[index]);
  }
  const auto size = static_cast<int>(values.size());
  const bool bitmap = options.format == Format::bitmap;
  const float step = threshold_for(values, options);
  Encoded result{.message = {size, size, std::bit_cast<std::int32_t>(step), bitmap ? 1 : 0}};
  if (bitmap) result.message.resize((size / 16) + 5);
  for (int index = 0; index < size; ++index) {
    const double value = values[index];
    const bool whole = value >= step || value <= -step;
    if (!whole && !(bitmap && value <= -step / 2)) continue;
    if (++result.found > options.limit.value_or(size)) continue;
    ++result.entries;
    values[index] = add(dtype, value, (value < 0 ? step : -step) / (whole ? 1.0 : 2.0));
    if (!bitmap) result.message.push_back(value < 0 ? -(index + 1) : index + 1);
    if (bitmap && whole) set_bit(result.message, index, 0);
    if (bitmap && value < 0) set_bit(result.message, index, 1);
  }
  if (!bitmap) result.message[0] = static_cast<int>(result.entries);
  result.residual = std::move(values);
  return result;
}

Reals reference_decode(DType dtype, Reals target, const std::vector<Message>& messages, double scale) {
  const DType wide = dtype == DType::float64 ? dtype : DType::float32;
  for (const Message& message : messages) {
    const double step = nearest(wide, std::bit_cast<float>(message[2]) * nearest(wide, scale));
    const auto move = [&](int index, double steps) {
      target[index] = add(dtype, target[index], steps * step);
    };
    for (int at = 0; at < message[0]; ++at) {
      if (message[3] == 0) {
        move(std::abs(message[4 + at]) - 1, message[4 + at] < 0 ? -1 : 1);
      } else if (has_bit(message, at, 0)) {
        move(at, has_bit(message, at, 1) ? -1 : 1);
      } else if (has_bit(message, at, 1)) {
        move(at, -0.5);
      }
    }
  }
  return target;
}

Reals sample(DType dtype, std::int64_t size, double threshold, unsigned seed) {
  const float step = static_cast<float>(threshold);
  const double edges[] = {step,     step / 2, std::nextafter(step, 0.0F), 0, 6e4, 3e38, 1e-7, 1e-40,
                          INFINITY, NAN};
  std::mt19937 random(seed);
  std::normal_distribution<double> gaussian;
  Reals values(size);
  for (double& value : values) {
    value = gaussian(random);
    if (random() % 16 == 0) value = std::copysign(edges[random() % std::size(edges)], value);
    value = nearest(dtype, value);
  }
  return values;
}

}  // namespace gradwire::nd4j::test
