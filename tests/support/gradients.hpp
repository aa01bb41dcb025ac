#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace gradwire::test {

enum class Pattern : std::uint8_t {
  gaussian,
  heavy_tailed,
  mostly_zero,
  all_zero,
  constant,
  uneven_rows,
  one_in_ten
};

inline constexpr std::array all_patterns{Pattern::gaussian,  Pattern::heavy_tailed, Pattern::mostly_zero,
                                         Pattern::all_zero,  Pattern::constant,     Pattern::uneven_rows,
                                         Pattern::one_in_ten};

inline std::string name_of(Pattern pattern) {
  constexpr std::array names{"gaussian", "heavy_tailed", "mostly_zero", "all_zero",
                             "constant", "uneven_rows",  "one_in_ten"};
  return names[static_cast<std::size_t>(pattern)];
}

/// Synthetic gradients. A step is a random window of a pool, with a random sign, which is much faster than
/// drawing every element again.
class GradientSource {
 public:
  GradientSource(Pattern pattern, std::size_t elements, unsigned seed)
      : random_(seed), pool_((2 * elements) + 5000), signs_(pattern != Pattern::constant) {
    std::normal_distribution<float> normal;
    std::student_t_distribution<float> student(2);
    float row_scale = 1;
    for (std::size_t index = 0; index < pool_.size(); ++index) {
      if (index % 384 == 0) row_scale = random_() % 4 == 0 ? 0 : std::exp(1.5F * normal(random_));
      float& value = pool_[index];
      if (pattern == Pattern::gaussian) value = normal(random_);
      if (pattern == Pattern::heavy_tailed) value = student(random_);
      if (pattern == Pattern::mostly_zero && random_() % 200 == 0) value = normal(random_);
      if (pattern == Pattern::one_in_ten && random_() % 10 == 0) value = normal(random_);
      if (pattern == Pattern::constant) value = 0.7F;
      if (pattern == Pattern::uneven_rows) value = row_scale * normal(random_);
    }
  }

  void fill(std::span<float> gradient, float scale = 1) {
    const float* from = &pool_[random_() % (pool_.size() - gradient.size())];
    if (signs_ && random_() % 2 == 0) scale = -scale;
    std::transform(from, from + gradient.size(), gradient.begin(),
                   [=](float value) { return value * scale; });
  }

  std::vector<float> next(std::size_t elements, float scale = 1) {
    std::vector<float> gradient(elements);
    fill(gradient, scale);
    return gradient;
  }

 private:
  std::mt19937 random_;
  std::vector<float> pool_;
  bool signs_;
};

template <class Range>
double norm(const Range& values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

template <class Left, class Right>
double distance(const Left& left, const Right& right) {
  double squares = 0;
  for (std::size_t index = 0; index < left.size(); ++index) {
    const double difference = static_cast<double>(left[index]) - right[index];
    squares += difference * difference;
  }
  return std::sqrt(squares);
}

}  // namespace gradwire::test
