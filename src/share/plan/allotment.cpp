#include "share/plan/allotment.hpp"

#include <algorithm>

#include "encode/layout.hpp"

namespace gradwire {
namespace {

/// A gain multiplies the budget, and is counted in these parts.
constexpr int gain_parts = 256;
constexpr int least_gain = 3 * gain_parts / 4;
constexpr int most_gain = 8 * gain_parts;

/// The highest number from `low` to `high` that passes `fits`, or else `low`.
template <class Test>
int highest(int low, int high, Test fits) {
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

class Allotter {
 public:
  Allotter(const Routing& routing, std::span<const TensorSpec> tensors, const Request& request)
      : routing_(routing), tensors_(tensors), request_(request) {}

  [[nodiscard]] Allotment with(int gain, bool heeds_needs) const {
    Allotment allotment{.bits = request_.bits == dense_bits ? routing_.bits : request_.bits};
    const double common =
        gain == gain_parts ? request_.bits : std::min(request_.bits * gain / gain_parts, max_bits);
    for (std::size_t index = 0; index < tensors_.size(); ++index) {
      const double need = heeds_needs && request_.needs[index] > 0 ? request_.needs[index] : dense_bits;
      allotment.tensor_bits.push_back(request_.own[index] > 0 ? request_.own[index] : std::min(common, need));
    }
    allotment.coded = coded_tensors(tensors_, allotment.bits, routing_.route.shaped, allotment.tensor_bits);
    return allotment;
  }

  [[nodiscard]] Allotment rebalanced() const {
    const auto fits = [&](int gain) { return keeps_to_budget(with(gain, false)); };
    const int even = fits(least_gain) ? highest(least_gain, gain_parts, fits) : gain_parts;
    Allotment evenly = with(even, false);
    if (with(even, true).tensor_bits == evenly.tensor_bits) return evenly;
    const std::int64_t limit = bytes_of(evenly);
    const auto sends_no_more = [&](int gain) { return bytes_of(with(gain, true)) <= limit; };
    return sends_no_more(even) ? with(highest(even, most_gain, sends_no_more), true) : evenly;
  }

 private:
  [[nodiscard]] std::int64_t bytes_of(const Allotment& allotment) const {
    return load_of(routing_.division, allotment.coded, allotment.bits).bytes_sent;
  }

  /// Whether one message of the whole tensors that share the budget would keep to it.
  [[nodiscard]] bool keeps_to_budget(const Allotment& allotment) const {
    std::int64_t elements = 0;
    std::int64_t words = 0;
    for (std::size_t index = 0; index < allotment.coded.size(); ++index) {
      const CodedTensor& part = allotment.coded[index];
      if (request_.own[index % tensors_.size()] > 0) continue;
      elements += part.is_side ? 0 : part.elements;
      words += native::slot_words(part.elements, allotment.bits * part.share);
    }
    return static_cast<double>(32 * native::framed_words(words)) <=
           request_.bits * static_cast<double>(elements);
  }

  const Routing& routing_;
  std::span<const TensorSpec> tensors_;
  const Request& request_;
};

void count_route(const Routing& routing, Allotment& allotment) {
  const auto is_dense = [](const CodedTensor& part) { return part.is_dense; };
  const bool has_dense = std::ranges::any_of(allotment.coded, is_dense);
  Route& route = allotment.route = {.notice = routing.route.notice};
  if (!has_dense || !std::ranges::all_of(allotment.coded, is_dense)) {
    const Load load = load_of(routing.division, allotment.coded, allotment.bits);
    route = routing.route;
    route.bytes_sent = load.bytes_sent;
    route.in_node_bytes = load.in_node_bytes;
    allotment.relayed = load.relayed;
  }
  if (!has_dense) return;
  for (const CodedTensor& part : allotment.coded) {
    if (part.is_dense && !part.is_side)
      allotment.dense_bytes += part.elements * std::int64_t(size_of(part.dtype));
  }
  route.bytes_sent += plain_sum_bytes(allotment.dense_bytes, routing.ranks);
}

}  // namespace

Request::Request(const SharerOptions& options, std::size_t tensors)
    : bits(options.bits == auto_bits ? std::max(options.least_bits, 1.0) : options.bits),
      own(tensors),
      needs(tensors),
      rebalances(options.rebalance && options.rounding == Rounding::nearest && options.decay == 1 &&
                 !options.step_size) {}

Allotment allot(const Routing& routing, std::span<const TensorSpec> tensors, const Request& request) {
  if (routing.division.shards.empty()) {
    const double bits = routing.route.exchange == Exchange::dense ? dense_bits : request.bits;
    return {.tensor_bits = std::vector(tensors.size(), bits), .bits = bits, .route = routing.route};
  }
  const Allotter allotter(routing, tensors, request);
  Allotment allotment = request.rebalances && request.bits != dense_bits ? allotter.rebalanced()
                                                                         : allotter.with(gain_parts, false);
  count_route(routing, allotment);
  return allotment;
}

}  // namespace gradwire
