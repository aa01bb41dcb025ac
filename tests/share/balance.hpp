#pragma once

#include "share/sharer_rig.hpp"

namespace gradwire::test {

/// One rank's sums, for the law of docs/design.md: what went in is what came out, plus what is owed, plus
/// what was counted as dropped. The rig needs track_dropped.
class Balance {
 public:
  Balance(Transport& transport, SharerRig& rig)
      : transport_(transport), rig_(rig), put_in_(rig.size()), got_out_(rig.size()) {}

  void offer(const Floats& values, std::size_t tensor) {
    add_to(rig_.part(put_in_, tensor), rig_.part(values, tensor));
  }

  void receive(const Floats& values, std::size_t tensor) {
    add_to(rig_.own_part(got_out_, tensor), rig_.own_part(values, tensor));
  }

  void offer(const Floats& values) { add_to(put_in_, values); }

  void receive(const Floats& values) {
    for (std::size_t tensor = 0; tensor < rig_.tensors.size(); ++tensor) receive(values, tensor);
  }

  /// One step, entered on both sides.
  void average(Floats& values) {
    offer(values);
    rig_.average(values);
    receive(values);
  }

  /// Collective. Checks the law for each tensor, and that replicas got the same bits.
  void expect_balance() {
    const bool scattered = rig_.sharer.route().exchange == Exchange::reduce_scatter;
    if (!scattered) {
      EXPECT_TRUE(same_on_all_ranks(transport_, got_out_));
    }
    std::vector<double> missing = put_in_;
    add_to(missing, rig_.residuals(), -1);
    add_to(missing, rig_.dropped(), -1);
    // Only one rank gets a scattered result, so it weighs more in the mean.
    const double weight = scattered ? transport_.ranks() : 1;
    for (std::size_t index = 0; index < missing.size(); ++index) missing[index] -= weight * got_out_[index];
    // The norms of what went in ride along.
    const std::size_t tensors = rig_.tensors.size();
    for (std::size_t tensor = 0; tensor < tensors; ++tensor)
      missing.push_back(norm(rig_.part(put_in_, tensor)));
    const Floats mean = mean_over_ranks(transport_, missing, rig_.stream());
    for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
      EXPECT_LE(norm(rig_.part(mean, tensor)), 4e-6 * mean[rig_.size() + tensor])
          << rig_.tensors[tensor].name;
    }
  }

 private:
  static void add_to(std::span<double> sums, std::span<const float> values, double sign = 1) {
    for (std::size_t index = 0; index < sums.size(); ++index) sums[index] += sign * values[index];
  }

  Transport& transport_;
  SharerRig& rig_;
  std::vector<double> put_in_;
  std::vector<double> got_out_;
};

}  // namespace gradwire::test
