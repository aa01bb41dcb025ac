#include "cli/train/sharing_flags.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "cli/refuse.hpp"

namespace gradwire::cli::train {
namespace {

constexpr std::array policies{ThresholdPolicy::fixed, ThresholdPolicy::adaptive,
                              ThresholdPolicy::target_sparsity};

// ND4J's own default, the adaptive policy, lets the sparsity rise to 1%, which saves only 100 times.
constexpr ThresholdPolicy default_policy = ThresholdPolicy::target_sparsity;
constexpr double default_threshold = 3e-3;
constexpr double default_sparsity = 3e-3;

/// Outside the range of --bits.
constexpr double bits_not_given = 0;

void refuse_if(bool given, std::string_view flag, std::string_view chosen) {
  if (given) refuse(fmt::format("{} does not go with {}", flag, chosen));
}

}  // namespace

void SharingFlags::declare(Flags& flags) {
  flags.choice("--codec", codec_, {"native", "nd4j"}, "Share gradients, or updates as ND4J does");
  flags.sharer_options(native_);
  native_.bits = bits_not_given;

  std::vector<std::string> names(policies.size());
  std::ranges::transform(policies, names.begin(), [](ThresholdPolicy policy) { return name_of(policy); });
  flags.choice("--policy", policy_, names,
               fmt::format("For nd4j: how the threshold moves [default: {}]", name_of(default_policy)));
  flags.number("--threshold", threshold_, Nd4jOptions::min_threshold, Nd4jOptions::max_threshold,
               fmt::format("For nd4j: the first threshold [default: {}]", default_threshold));
  flags.number("--target-sparsity", sparsity_, 1e-6, 0.06,
               fmt::format("For nd4j: the target share of elements sent [default: {}]", default_sparsity));
}

SharerOptions SharingFlags::options() const {
  if (codec_ == "nd4j") {
    refuse_if(native_.exchange != Exchange::automatic && native_.exchange != Exchange::gather,
              fmt::format("--exchange {}", name_of(native_.exchange)), "--codec nd4j");
    refuse_if(native_.bits != bits_not_given, "--bits", "--codec nd4j");
    refuse_if(native_.guard, "--guard", "--codec nd4j");
    return {.nd4j = nd4j_options()};
  }
  refuse_if(!policy_.empty(), "--policy", "--codec native");
  refuse_if(threshold_.has_value(), "--threshold", "--codec native");
  refuse_if(sparsity_.has_value(), "--target-sparsity", "--codec native");
  SharerOptions options = native_;
  if (options.bits == bits_not_given) options.bits = SharerOptions{}.bits;
  return options;
}

Nd4jOptions SharingFlags::nd4j_options() const {
  Nd4jOptions options{.policy = default_policy,
                      .threshold = threshold_.value_or(default_threshold),
                      .target_sparsity = sparsity_.value_or(default_sparsity)};
  for (const ThresholdPolicy policy : policies) {
    if (name_of(policy) == policy_) options.policy = policy;
  }
  refuse_if(sparsity_ && options.policy != ThresholdPolicy::target_sparsity, "--target-sparsity",
            "--policy " + policy_);
  return options;
}

}  // namespace gradwire::cli::train
