#include "cli/bench/linalg/raw.hpp"

#include <cblas.h>
#include <lapacke.h>

#include <algorithm>
#include <vector>

namespace gradwire::cli::bench {
namespace {

class OpenBlas final : public RawLibrary {
 public:
  explicit OpenBlas(int order)
      : n_(order), work_((2 * order * order) + (70 * (order + 65))), integers_((5 * order) + 3) {}

  void gemv(const float* a, const float* x, float* y) override {
    cblas_sgemv(CblasColMajor, CblasNoTrans, n_, n_, 1, a, n_, x, 1, 0, y, 1);
  }

  void gemm(const float* a, const float* b, float* c) override {
    cblas_sgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, n_, n_, n_, 1, a, n_, b, n_, 0, c, n_);
  }

  void getrf(float* a, std::int64_t* pivots) override {
    LAPACKE_sgetrf_work(LAPACK_COL_MAJOR, n_, n_, a, n_, integers_.data());
    std::copy_n(integers_.begin(), n_, pivots);
  }

  void syev(float* a, float* values) override {
    LAPACKE_ssyevd_work(LAPACK_COL_MAJOR, 'V', 'L', n_, a, n_, values, work_.data(),
                        static_cast<int>(work_.size()), integers_.data(), static_cast<int>(integers_.size()));
  }

 private:
  int n_;
  std::vector<float> work_;
  std::vector<int> integers_;
};

}  // namespace

std::unique_ptr<RawLibrary> make_cpu_library(int order) { return std::make_unique<OpenBlas>(order); }

}  // namespace gradwire::cli::bench
