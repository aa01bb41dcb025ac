#pragma once

#include "share/sharer_rig.hpp"

namespace gradwire::test {

/// shaping_test.cpp instantiates this suite for all of its files.
using Shaping = RanksTest;

inline TensorSpec matrix(std::string name, std::int64_t rows, std::int64_t columns,
                         DType dtype = DType::float32) {
  return {std::move(name), rows * columns, dtype, {rows, columns}};
}

inline std::vector<SharerOptions> each_shaped_exchange(const Transport& transport,
                                                       const SharerOptions& options = {}) {
  std::vector<SharerOptions> all = each_exchange(transport, options);
  std::erase_if(all, [](const SharerOptions& each) {
    return each.exchange == Exchange::dense || each.exchange == Exchange::reduce_scatter;
  });
  return all;
}

/// Multiplies each element of a matrix by factor(row, column).
template <class Factor>
Floats weighted(Floats values, std::int64_t columns, Factor factor) {
  for (std::int64_t index = 0; index < std::ssize(values); ++index)
    values[index] *= factor(index / columns, index % columns);
  return values;
}

/// Runs `steps` steps, and gives the last one's result and true mean.
template <class Next>
std::pair<Floats, Floats> last_of(Transport& transport, SharerRig& rig, int steps, Next next) {
  for (int step = 1; step < steps; ++step) static_cast<void>(rig.result_of(next()));
  const Floats values = next();
  return {rig.result_of(values), mean_over_ranks(transport, values, rig.stream())};
}

}  // namespace gradwire::test
