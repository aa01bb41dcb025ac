#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cli/bench/linalg/rig.hpp"

namespace gradwire::cli::bench {
namespace {

using linalg::Binary;
using linalg::Matrix;
using linalg::Reduction;
using linalg::Unary;
using Set = LinalgRig::Set;

/// The reference is slow, so it checks one element in this many. All are checked for having been written.
constexpr std::int64_t checked_one_in = 13;

struct Function {
  const char* name;
  Unary op;
  double (*reference)(double);
};

constexpr std::array<Function, 12> functions{{{"sin", Unary::sin, ::sin},
                                              {"cos", Unary::cos, ::cos},
                                              {"tan", Unary::tan, ::tan},
                                              {"asin", Unary::asin, ::asin},
                                              {"acos", Unary::acos, ::acos},
                                              {"atan", Unary::atan, ::atan},
                                              {"sinh", Unary::sinh, ::sinh},
                                              {"cosh", Unary::cosh, ::cosh},
                                              {"tanh", Unary::tanh, ::tanh},
                                              {"asinh", Unary::asinh, ::asinh},
                                              {"acosh", Unary::acosh, ::acosh},
                                              {"atanh", Unary::atanh, ::atanh}}};

bool is_near(double found, double expected) {
  return std::abs(found - expected) <= 0x5p-23 * std::abs(expected);
}

class StreamingRows {
 public:
  StreamingRows(LinalgRig& rig, std::vector<LinalgRow>& rows)
      : rig_(rig), context_(rig.context()), rows_(rows), n_(rig.order()), a_(rig.a()), b_(rig.b()) {}

  void measure_copies() {
    map(
        "fill", "contiguous", 1, [&](const Set& set) { fill(context_, set.out, 2.5); },
        [](auto) { return 2.5; });
    map(
        "copy", "contiguous", 2, [&](const Set& set) { linalg::copy(context_, set.a, set.out); },
        [&](auto i) { return a_[i]; });
    map(
        "transpose", "contiguous", 2, [&](const Set& set) { transpose(context_, set.a, set.out); },
        [&](auto i) { return a_[mirrored(i)]; });
  }

  void measure_functions() {
    for (const Function& function : functions) {
      const bool over_one = function.op == Unary::acosh;
      map(
          function.name, "contiguous", 2,
          [&](const Set& set) { apply(context_, function.op, over_one ? set.b : set.a, set.out); },
          [&](auto i) { return function.reference((over_one ? b_ : a_)[i]); });
    }
  }

  void measure_arithmetic() {
    const auto with_b = [&](Binary op) {
      return [this, op](const Set& set) { apply(context_, op, set.a, set.b, set.out); };
    };
    const auto sum = [&](auto i) { return a_[i] + b_[i]; };
    map("add", "contiguous", 3, with_b(Binary::add), sum);
    map("subtract", "contiguous", 3, with_b(Binary::subtract), [&](auto i) { return a_[i] - b_[i]; });
    map("multiply", "contiguous", 3, with_b(Binary::multiply), [&](auto i) { return a_[i] * b_[i]; });
    map("divide", "contiguous", 3, with_b(Binary::divide), [&](auto i) { return a_[i] / b_[i]; });
    map(
        "divide", "by a scalar", 2,
        [&](const Set& set) { apply(context_, Binary::divide, set.a, 3.0, set.out); },
        [&](auto i) { return a_[i] / 3; });
    map(
        "add", "in place", 3, [&](const Set& set) { apply(context_, Binary::add, set.out, set.b, set.out); },
        sum, Start::as_a);
    map(
        "add", "repeated column", 2,
        [&](const Set& set) { apply(context_, Binary::add, set.a, set.b.block(0, 0, n_, 1), set.out); },
        [&](auto i) { return a_[i] + b_[i % n_]; });
    map(
        "add", "mixed layouts", 3,
        [&](const Set& set) { apply(context_, Binary::add, set.a, set.b.transposed(), set.out); },
        [&](auto i) { return a_[i] + b_[mirrored(i)]; });
    map(
        "add", "padded", 3.0 * padded_share(),
        [&](const Set& set) { apply(context_, Binary::add, padded(set.a), padded(set.b), padded(set.out)); },
        [&](auto i) { return i % n_ < n_ - 1 ? sum(i) : a_[i]; }, Start::as_a);
  }

  // a's elements are multiples of 2^-22, so that their sums are exact.
  void measure_reductions() {
    const Buffer result(context_.device(), DType::float64, 1);
    const auto reduction = [&](const char* name, Reduction op, bool pads, double expected) {
      const auto call = [&](const Set& set) {
        reduce(context_, op, pads ? padded(set.a) : set.a, result.view());
      };
      rig_.poison(result.view());
      LinalgRow& row = time(name, pads ? "padded" : "contiguous", pads ? padded_share() : 1, call);
      row.verified = rig_.download<double>(result.view())[0] == expected;
    };
    const double total = std::accumulate(a_.begin(), a_.end(), 0.0);
    double of_last_row = 0;
    for (std::int64_t column = 1; column <= n_; ++column) of_last_row += a_[(column * n_) - 1];
    const auto [least, most] = std::ranges::minmax(a_);
    reduction("sum", Reduction::sum, false, total);
    reduction("min", Reduction::min, false, least);
    reduction("max", Reduction::max, false, most);
    reduction("max_magnitude", Reduction::max_magnitude, false, std::max(most, -least));

    const Buffer count(context_.device(), DType::int64, 1);
    rig_.poison(count.view());
    LinalgRow& counted = time("count_if", "contiguous", 1, [&](const Set& set) {
      count_if(context_, set.a, linalg::Comparison::less, 0.25, count.view());
    });
    counted.verified = rig_.download<std::int64_t>(count.view())[0] ==
                       std::ranges::count_if(a_, [](float value) { return value < 0.25F; });
    reduction("sum", Reduction::sum, true, total - of_last_row);

    bool found = true;
    LinalgRow& searched = time("contains", "result to the host", 1, [&](const Set& set) {
      found = contains(context_, set.a, a_.back()) && found;
    });
    searched.verified = found && !contains(context_, rig_.first_set().a, 1);
  }

 private:
  /// What `out` holds before the call that is checked.
  enum class Start : std::uint8_t { poisoned, as_a };

  [[nodiscard]] std::int64_t mirrored(std::int64_t index) const { return (index % n_ * n_) + (index / n_); }
  [[nodiscard]] Matrix padded(const Matrix& matrix) const { return matrix.block(0, 0, n_ - 1, n_); }
  [[nodiscard]] double padded_share() const { return static_cast<double>(n_ - 1) / static_cast<double>(n_); }

  void copy_a(const Set& set) const { copy(set.a.storage, set.out.storage, context_.stream()); }

  /// `passes` is how many matrices the call reads or writes. A copy makes two.
  LinalgRow& time(const char* routine, const char* operands, double passes, const LinalgRig::Call& call) {
    const auto [ms, copy_ms] = rig_.time_short(call, [&](const Set& set) { copy_a(set); });
    const std::int64_t bytes = std::llround(passes * static_cast<double>(a_.size() * sizeof(float)));
    return rows_.emplace_back(LinalgRow{routine, operands, ms, copy_ms * passes / 2, bytes});
  }

  /// `expected` is given an element's place in memory.
  void map(const char* routine, const char* operands, double passes, const LinalgRig::Call& call,
           const std::function<double(std::int64_t)>& expected, Start start = Start::poisoned) {
    LinalgRow& row = time(routine, operands, passes, call);
    const Set& set = rig_.first_set();
    if (start == Start::as_a) {
      copy_a(set);
    } else {
      rig_.poison(set.out.storage);
    }
    call(set);
    const std::vector<float> out = rig_.download(set.out.storage);
    row.verified = std::ranges::none_of(out, [](float value) { return std::isnan(value); });
    for (std::int64_t i = std::ssize(out) - 1; i >= 0; i -= checked_one_in) {
      row.verified = row.verified && is_near(out[i], expected(i));
    }
  }

  LinalgRig& rig_;
  linalg::Context& context_;
  std::vector<LinalgRow>& rows_;
  std::int64_t n_;
  const std::vector<float>& a_;
  const std::vector<float>& b_;
};

}  // namespace

void measure_streaming(LinalgRig& rig, std::vector<LinalgRow>& rows) {
  StreamingRows streaming(rig, rows);
  streaming.measure_copies();
  streaming.measure_functions();
  streaming.measure_arithmetic();
  streaming.measure_reductions();
}

}  // namespace gradwire::cli::bench
