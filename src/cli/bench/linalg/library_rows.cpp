#include <cmath>
#include <numeric>
#include <utility>

#include "cli/bench/linalg/raw.hpp"
#include "cli/bench/linalg/rig.hpp"

// Each result is checked by what it does to one random vector, in float64.
namespace gradwire::cli::bench {
namespace {

using linalg::Op;
using Set = LinalgRig::Set;
using Column = std::vector<double>;

/// Which matrix is meant, of one that is stored by columns.
enum class Part : std::uint8_t { all, unit_lower, upper, symmetric_lower };

Column times(const std::vector<float>& matrix, const Column& x, Part part = Part::all) {
  const std::size_t n = x.size();
  Column y = part == Part::unit_lower ? x : Column(n);
  for (std::size_t j = 0; j < n; ++j) {
    const float* column = &matrix[j * n];
    std::size_t first = part == Part::symmetric_lower ? j : 0;
    if (part == Part::unit_lower) first = j + 1;
    for (std::size_t i = first; i < (part == Part::upper ? j + 1 : n); ++i) y[i] += column[i] * x[j];
    if (part != Part::symmetric_lower) continue;
    for (std::size_t i = j + 1; i < n; ++i) y[j] += column[i] * x[i];
  }
  return y;
}

double length_of(const Column& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

class LibraryRows {
 public:
  LibraryRows(LinalgRig& rig, std::vector<LinalgRow>& rows)
      : rig_(rig),
        context_(rig.context()),
        rows_(rows),
        n_(static_cast<int>(rig.order())),
        raw_(context_.device().is_cuda() ? make_cuda_library(n_, context_.device(), context_.stream())
                                         : make_cpu_library(n_)),
        probe_(rig.a().begin(), rig.a().begin() + n_),
        vector_(context_.device(), DType::float32, n_),
        pivots_(context_.device(), DType::int64, n_) {}

  void measure_gemv() {
    const LinalgRig::Call ours = [&](const Set& set) {
      gemv(context_, Op::none, 1, set.b, set.a.column(0), 0, linalg::vector_of(vector_.view()));
    };
    const LinalgRig::Call raw = [&](const Set& set) { raw_->gemv(data(set.b), data(set.a), vector()); };
    const Check check = [&] {
      const std::vector<float> y = rig_.download(vector_.view());
      return agree({y.begin(), y.end()}, times(rig_.b(), probe_));
    };
    const LinalgRig::Times taken = rig_.time_short(ours, raw);
    add("gemv", "column-major", taken, check(), ours, check);
  }

  void measure_gemm() {
    compare(
        "gemm", "column-major", [&](const Set& set) { gemm(context_, 1, set.a, set.b, 0, set.out); },
        [&](const Set& set) { raw_->gemm(data(set.a), data(set.b), data(set.out)); },
        [&] { return agree(times(out(), probe_), times(rig_.a(), times(rig_.b(), probe_))); });
  }

  void measure_getrf() {
    const auto raw = [&](const Set& set) { raw_->getrf(data(set.out), pivots_.view().as<std::int64_t>()); };
    compare(
        "getrf", "column-major", [&](const Set& set) { note(getrf(context_, set.out, pivots_.view())); }, raw,
        [&] { return factors_agree(out(), rig_.a()); });

    // Read by rows, the same memory holds the transpose.
    const LinalgRig::Call by_rows = [&](const Set& set) {
      note(getrf(context_, set.out.transposed(), pivots_.view()));
    };
    const LinalgRig::Times taken = rig_.time_long(by_rows, raw, [&](const Set& set) { reset(set); });
    add("getrf", "row-major", taken, factors_agree(out(), rig_.a()), by_rows,
        [&] { return factors_agree(transposed(out()), transposed(rig_.a())); });
  }

  void measure_syev() {
    compare(
        "syev", "with vectors",
        [&](const Set& set) {
          note(syev(context_, linalg::Triangle::lower, set.out, linalg::vector_of(vector_.view()), set.out));
        },
        [&](const Set& set) { raw_->syev(data(set.out), vector()); },
        [&] {
          const std::vector<float> vectors = out();
          const std::vector<float> values = rig_.download(vector_.view());
          Column scaled = probe_;
          for (int i = 0; i < n_; ++i) scaled[i] *= values[i];
          const Column mixed = times(vectors, probe_);
          return agree({length_of(mixed)}, {length_of(probe_)}) &&
                 agree(times(vectors, scaled), times(rig_.a(), mixed, Part::symmetric_lower));
        });
  }

 private:
  using Check = std::function<bool()>;

  static float* data(const linalg::Matrix& matrix) { return matrix.storage.as<float>(); }
  [[nodiscard]] float* vector() const { return vector_.view().as<float>(); }
  [[nodiscard]] std::vector<float> out() const { return rig_.download(rig_.first_set().out.storage); }
  void note(linalg::Outcome outcome) { succeeded_ = succeeded_ && outcome.ok(); }

  [[nodiscard]] bool agree(Column found, const Column& expected) const {
    for (std::size_t i = 0; i < found.size(); ++i) found[i] -= expected[i];
    return length_of(found) <= 4 * (n_ + 16) * 0x1p-23 * length_of(expected);
  }

  [[nodiscard]] bool factors_agree(const std::vector<float>& factors, const std::vector<float>& a) const {
    const std::vector<std::int64_t> pivots = rig_.download<std::int64_t>(pivots_.view());
    Column expected = times(a, probe_);
    for (int i = 0; i < n_; ++i) {
      if (pivots[i] < 1 || pivots[i] > n_) return false;
      std::swap(expected[i], expected[pivots[i] - 1]);
    }
    return agree(times(factors, times(factors, probe_, Part::upper), Part::unit_lower), expected);
  }

  [[nodiscard]] std::vector<float> transposed(std::vector<float> matrix) const {
    const std::size_t n = n_;
    for (std::size_t j = 0; j < n; ++j) {
      for (std::size_t i = 0; i < j; ++i) std::swap(matrix[(j * n) + i], matrix[(i * n) + j]);
    }
    return matrix;
  }

  void reset(const Set& set) {
    copy(set.a.storage, set.out.storage, context_.stream());
    rig_.poison(vector_.view());
    rig_.poison(pivots_.view());
  }

  void compare(const char* routine, const char* operands, const LinalgRig::Call& ours,
               const LinalgRig::Call& raw, const Check& check) {
    const LinalgRig::Times taken = rig_.time_long(ours, raw, [&](const Set& set) { reset(set); });
    add(routine, operands, taken, check(), ours, check);
  }

  /// The baseline is checked too: a wrong one may be fast.
  void add(const char* routine, const char* operands, LinalgRig::Times taken, bool baseline_right,
           const LinalgRig::Call& ours, const Check& check) {
    reset(rig_.first_set());
    ours(rig_.first_set());
    const bool right = std::exchange(succeeded_, true) && baseline_right && check();
    rows_.push_back({routine, operands, taken.ms, taken.baseline_ms, std::nullopt, right});
  }

  LinalgRig& rig_;
  linalg::Context& context_;
  std::vector<LinalgRow>& rows_;
  int n_;
  std::unique_ptr<RawLibrary> raw_;
  Column probe_;  // The first column of a.
  Buffer vector_;
  Buffer pivots_;
  bool succeeded_ = true;
};

}  // namespace

void measure_library(LinalgRig& rig, std::vector<LinalgRow>& rows) {
  LibraryRows library(rig, rows);
  library.measure_gemv();
  library.measure_gemm();
  library.measure_getrf();
  library.measure_syev();
}

}  // namespace gradwire::cli::bench
