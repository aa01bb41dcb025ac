#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/bench/machine.hpp"
#include "gradwire/buffer.hpp"
#include "gradwire/linalg.hpp"

namespace gradwire::cli::bench {

/// One row of `bench linalg`.
struct LinalgRow {
  std::string routine;
  std::string operands;
  double ms = 0;
  /// The time of the raw library call, or with `bytes`, of moving that many at the speed of a copy.
  double baseline_ms = 0;
  std::optional<std::int64_t> bytes;
  bool verified = false;
};

/// The square float32 matrices that all rows work on, and the way in which they are timed.
class LinalgRig {
 public:
  /// a's elements are in (-1, 1), and b's in (1, 2).
  struct Set {
    linalg::Matrix a;
    linalg::Matrix b;
    linalg::Matrix out;
  };
  using Call = std::function<void(const Set&)>;

  /// Medians, of one call. The baseline is the last to run.
  struct Times {
    double ms;
    double baseline_ms;
  };

  LinalgRig(Machine& machine, std::int64_t order);

  [[nodiscard]] static std::int64_t required_bytes(Device device, std::int64_t order);

  [[nodiscard]] linalg::Context& context() { return context_; }
  [[nodiscard]] std::int64_t order() const { return order_; }
  [[nodiscard]] const Set& first_set() const { return sets_.front(); }
  [[nodiscard]] const std::vector<float>& a() const { return a_; }
  [[nodiscard]] const std::vector<float>& b() const { return b_; }

  /// Times calls of microseconds. On a GPU a sample is 16 calls that take turns among four equal sets, so
  /// that neither the cache nor the timer's own cost counts.
  [[nodiscard]] Times time_short(const Call& call, const Call& baseline);

  /// Times single calls on the first set, each after `reset`.
  [[nodiscard]] Times time_long(const Call& call, const Call& baseline, const Call& reset);

  /// Makes every element NaN, or -1.
  void poison(View view) { machine_.fill(view); }

  /// It waits.
  template <class T = float>
  [[nodiscard]] std::vector<T> download(ConstView view) const {
    std::vector<T> values(view.size);
    synchronize(machine_.device(), machine_.stream());
    copy(view, view_of(values), machine_.stream());
    synchronize(machine_.device(), machine_.stream());
    return values;
  }

 private:
  [[nodiscard]] Times time(int batch, const Call& call, const Call& baseline, const Call& reset);

  Machine& machine_;
  std::int64_t order_;
  linalg::Context context_;
  std::vector<float> a_;
  std::vector<float> b_;
  std::vector<Buffer> buffers_;
  std::vector<Set> sets_;
};

/// Element-wise operations and reductions, beside a copy.
void measure_streaming(LinalgRig& rig, std::vector<LinalgRow>& rows);

/// gemv, gemm, getrf and syev, beside the library's own calls.
void measure_library(LinalgRig& rig, std::vector<LinalgRow>& rows);

}  // namespace gradwire::cli::bench
