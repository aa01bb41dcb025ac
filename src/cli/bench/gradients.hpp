#pragma once

#include <string>

#include "cli/bench/machine.hpp"
#include "gradwire/array_file.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::cli::bench {

/// A numbered series of gradients of one kind, made on the machine's device.
class Gradients {
 public:
  [[nodiscard]] static Gradients gaussian(Machine& machine);

  /// Gaussian, times a log-normal factor for each row. Its levels have about the entropy of real gradients'.
  [[nodiscard]] static Gradients heavy_tailed(Machine& machine);

  /// The first `elements` of a file, which must be finite. They are gradient 0.
  [[nodiscard]] static Gradients recorded(Machine& machine, ArrayReader& file, std::int64_t elements);

  [[nodiscard]] const std::string& name() const { return name_; }

  /// No element is larger in size.
  [[nodiscard]] float bound() const { return bound_; }

  void write(std::uint64_t number, View target, float gain = 1) const;

 private:
  Gradients(Machine& machine, std::string name, ConstView source, Recipe recipe);

  Machine* machine_;
  std::string name_;
  Buffer source_;
  Recipe recipe_;
  float bound_ = 0;
};

}  // namespace gradwire::cli::bench
