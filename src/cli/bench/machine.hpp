#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/element_ops.hpp"
#include "gradwire/view.hpp"

namespace gradwire::cli::bench {

/// Another way to do the work of ND4J's threshold encoder, on float32.
class Baseline {
 public:
  Baseline() = default;
  Baseline(const Baseline&) = delete;
  Baseline& operator=(const Baseline&) = delete;
  virtual ~Baseline() = default;

  [[nodiscard]] virtual std::string name() const = 0;

  /// Adds the gradient to the values, lists the hits in `entries`, which has room for all elements, and takes
  /// a step from each.
  virtual void encode(View values, ConstView gradient, float threshold, View entries) = 0;

  /// How many entries the last encode listed. It waits.
  [[nodiscard]] virtual std::int64_t listed() = 0;
};

/// All that a benchmark does differently on the CPU and on a GPU. Work is ordered by stream(), and views
/// start at a multiple of 16 bytes.
class Machine {
 public:
  /// Untimed work before each call. It is told whether the call is the last.
  using Prepare = std::function<void(bool)>;
  using Work = std::function<void()>;

  Machine() = default;
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;
  virtual ~Machine() = default;

  [[nodiscard]] virtual Device device() const = 0;
  [[nodiscard]] virtual Stream stream() const = 0;
  [[nodiscard]] virtual int threads() const = 0;  ///< 0 on a GPU.
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::int64_t free_bytes() const = 0;

  /// The floor of encoding. The sums are float32, and the values of any gradient type.
  virtual void add(View sums, ConstView values) = 0;

  /// The floor of decoding. It sets every bit, which is NaN in each type, so it also poisons outputs.
  virtual void fill(View target) = 0;

  virtual void generate(const Recipe& recipe, View gradient) = 0;
  virtual void apply(const Pass& pass, std::int64_t elements) = 0;

  /// For how many elements the answer is yes. It waits.
  [[nodiscard]] virtual std::int64_t count(const Question& question, std::int64_t elements) = 0;

  /// Digests values of any gradient type, which are a vector's elements from `first` on, however aligned. It
  /// waits.
  [[nodiscard]] virtual Digest digest(ConstView values, std::int64_t first) = 0;

  /// The milliseconds that each call of `work` takes. It waits.
  [[nodiscard]] virtual std::vector<double> time(int calls, const Prepare& prepare, const Work& work) = 0;

  /// The kernels and fills that `work` would queue on a GPU, without running them.
  [[nodiscard]] virtual std::optional<std::int64_t> count_launches(const Work& /*work*/) {
    return std::nullopt;
  }

  /// They must not outlive this machine.
  [[nodiscard]] virtual std::vector<std::unique_ptr<Baseline>> baselines() = 0;
};

[[nodiscard]] std::unique_ptr<Machine> make_cpu_machine(int threads);

/// The GPU must be the current one for as long as the machine is used.
[[nodiscard]] std::unique_ptr<Machine> make_cuda_machine(Device gpu);

/// cub::DeviceSelect and thrust::copy_if.
[[nodiscard]] std::vector<std::unique_ptr<Baseline>> make_cuda_baselines(Machine& machine);

}  // namespace gradwire::cli::bench
