#pragma once

#include <limits>

#include "linalg/kernels/operations.hpp"

namespace gradwire::linalg::detail {

/// A reduction, as shares that can run side by side. Totals are float64, which holds every count exactly.
template <class T, FoldCall::Kind kind>
class Fold {
  using Kind = FoldCall::Kind;

  static constexpr bool adds = kind == Kind::sum || kind == Kind::count;

 public:
  /// How many packs a share loads before it uses the first.
  static constexpr int packs_in_flight = 4;

  /// The least is found as the greatest of the negated elements.
  static constexpr double identity =
      kind == Kind::min || kind == Kind::max ? -std::numeric_limits<double>::infinity() : 0;

  explicit Fold(const FoldCall& call)
      : extent_(call.extent),
        a_(call.a),
        plain_packs_(extent_.lines == 1 && a_.starts_with_packs() ? extent_.length / Pack<T>::size : 0),
        result_(call.result.data),
        result_type_(call.result.dtype),
        skip_nans_(call.skip_nans),
        outside_(call.counted.outside),
        low_(static_cast<T>(call.counted.low)),
        high_(static_cast<T>(call.counted.high)) {}

  [[nodiscard]] std::int64_t packs() const { return extent_.lines * packs_in<T>(extent_.length); }

  template <class Total>
  GRADWIRE_HD static Total join(Total a, Total b) {
    return adds ? a + b : larger_of(a, b);
  }

  /// The total of every `shares`-th pack, from pack `first` on.
  [[nodiscard]] GRADWIRE_HD double share(std::int64_t first, std::int64_t shares) const {
    if (plain_packs_ == 0) return share_of_lines(first, shares);
    double total = identity;
    for (std::int64_t pack = first; pack < plain_packs_; pack += packs_in_flight * shares) {
      Pack<T> loaded[packs_in_flight]{};
      for (int i = 0; i < packs_in_flight; ++i) {
        if (pack + (i * shares) < plain_packs_) loaded[i] = a_.packs()[pack + (i * shares)];
      }
      for (int i = 0; i < packs_in_flight; ++i) {
        if (pack + (i * shares) < plain_packs_) total = join(total, total_of(loaded[i], Pack<T>::size));
      }
    }
    const Place rest = place_of<T>(0, plain_packs_, extent_.length);
    return first == 0 && rest.count > 0 ? join(total, total_of(a_.load(rest), rest.count)) : total;
  }

  /// Stores the result, given the total of all shares.
  GRADWIRE_HD void finish(double total) const {
    if (kind == Kind::min) total = -total;
    if (result_type_ == DType::float32) {
      *static_cast<float*>(result_) = static_cast<float>(total);
    } else if (result_type_ == DType::float64) {
      *static_cast<double*>(result_) = total;
    } else {
      *static_cast<std::int64_t*>(result_) = static_cast<std::int64_t>(total);
    }
  }

 private:
  using Term = std::conditional_t<kind == Kind::sum, double, std::conditional_t<kind == Kind::count, int, T>>;

  [[nodiscard]] GRADWIRE_HD double share_of_lines(std::int64_t first, std::int64_t shares) const {
    double total = identity;
    const std::int64_t across = packs_in<T>(extent_.length);
    if (first >= extent_.lines * across) return total;
    const std::int64_t lines_ahead = shares / across;
    const std::int64_t packs_ahead = shares - (lines_ahead * across);
    std::int64_t line = first / across;
    std::int64_t pack = first - (line * across);
    while (line < extent_.lines) {
      Pack<T> loaded[packs_in_flight]{};
      int counts[packs_in_flight]{};
      for (int i = 0; i < packs_in_flight; ++i) {
        if (line >= extent_.lines) continue;
        const Place place = place_of<T>(line, pack, extent_.length);
        loaded[i] = a_.load(place);
        counts[i] = place.count;
        line += lines_ahead;
        pack += packs_ahead;
        if (pack >= across) {
          pack -= across;
          ++line;
        }
      }
      for (int i = 0; i < packs_in_flight; ++i) {
        if (counts[i] > 0) total = join(total, total_of(loaded[i], counts[i]));
      }
    }
    return total;
  }

  [[nodiscard]] GRADWIRE_HD Term term_of(T element) const {
    if constexpr (kind == Kind::count) {
      // Without branches, which a CPU could not predict.
      return (int{element >= low_} & int{element <= high_}) ^ int { outside_ };
    } else {
      if (kind == Kind::min) element = -element;
      if (kind == Kind::max_magnitude) element = std::fabs(element);
      return skip_nans_ && is_nan(element) ? static_cast<T>(identity) : element;
    }
  }

  [[nodiscard]] GRADWIRE_HD double total_of(const Pack<T>& pack, int count) const {
    Term total = term_of(pack.values[0]);
    for (int i = 1; i < Pack<T>::size; ++i) {
      if (i < count) total = join(total, term_of(pack.values[i]));
    }
    return total;
  }

  Extent extent_;
  Strided<T> a_;
  std::int64_t plain_packs_;  // Whole, aligned packs of a single line.
  void* result_;
  DType result_type_;
  bool skip_nans_;
  bool outside_;
  T low_;
  T high_;
};

/// Calls `body` with the call's Fold.
template <class Body>
void with_fold(const FoldCall& call, const Body& body) {
  with_real_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    using Kind = FoldCall::Kind;
    if (call.kind == Kind::sum) return body(Fold<T, Kind::sum>(call));
    if (call.kind == Kind::min) return body(Fold<T, Kind::min>(call));
    if (call.kind == Kind::max) return body(Fold<T, Kind::max>(call));
    if (call.kind == Kind::max_magnitude) return body(Fold<T, Kind::max_magnitude>(call));
    body(Fold<T, Kind::count>(call));
  });
}

}  // namespace gradwire::linalg::detail
