#pragma once

#include <optional>
#include <string>

#include "cli/flags.hpp"

namespace gradwire::cli::train {

/// --codec, and the flags of each codec.
class SharingFlags {
 public:
  void declare(Flags& flags);

  /// Throws if a flag was given that the chosen codec or policy has no use for.
  [[nodiscard]] SharerOptions options() const;

 private:
  [[nodiscard]] Nd4jOptions nd4j_options() const;

  std::string codec_ = "native";
  SharerOptions native_;
  std::string policy_;
  std::optional<double> threshold_;
  std::optional<double> sparsity_;
};

}  // namespace gradwire::cli::train
