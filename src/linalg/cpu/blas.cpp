#include <cblas.h>

#include "core/fail.hpp"
#include "linalg/blas_calls.hpp"

namespace gradwire::linalg {
namespace detail {
namespace {

class OpenBlas final : public Blas {
 public:
  static constexpr Family axpy{cblas_saxpy, cblas_daxpy, cblas_caxpy, cblas_zaxpy};
  static constexpr Family dotu{cblas_sdot, cblas_ddot, cblas_cdotu_sub, cblas_zdotu_sub};
  static constexpr Family dotc{cblas_sdot, cblas_ddot, cblas_cdotc_sub, cblas_zdotc_sub};
  static constexpr Family nrm2{cblas_snrm2, cblas_dnrm2, cblas_scnrm2, cblas_dznrm2};
  static constexpr Family gemv{cblas_sgemv, cblas_dgemv, cblas_cgemv, cblas_zgemv};
  static constexpr Family gbmv{cblas_sgbmv, cblas_dgbmv, cblas_cgbmv, cblas_zgbmv};
  static constexpr Family hemv{cblas_ssymv, cblas_dsymv, cblas_chemv, cblas_zhemv};
  static constexpr Family hbmv{cblas_ssbmv, cblas_dsbmv, cblas_chbmv, cblas_zhbmv};
  static constexpr Family hpmv{cblas_sspmv, cblas_dspmv, cblas_chpmv, cblas_zhpmv};
  static constexpr Family trmv{cblas_strmv, cblas_dtrmv, cblas_ctrmv, cblas_ztrmv};
  static constexpr Family tbmv{cblas_stbmv, cblas_dtbmv, cblas_ctbmv, cblas_ztbmv};
  static constexpr Family tpmv{cblas_stpmv, cblas_dtpmv, cblas_ctpmv, cblas_ztpmv};
  static constexpr Family trsv{cblas_strsv, cblas_dtrsv, cblas_ctrsv, cblas_ztrsv};
  static constexpr Family tbsv{cblas_stbsv, cblas_dtbsv, cblas_ctbsv, cblas_ztbsv};
  static constexpr Family tpsv{cblas_stpsv, cblas_dtpsv, cblas_ctpsv, cblas_ztpsv};
  static constexpr Family geru{cblas_sger, cblas_dger, cblas_cgeru, cblas_zgeru};
  static constexpr Family her{cblas_ssyr, cblas_dsyr, cblas_cher, cblas_zher};
  static constexpr Family hpr{cblas_sspr, cblas_dspr, cblas_chpr, cblas_zhpr};
  static constexpr Family her2{cblas_ssyr2, cblas_dsyr2, cblas_cher2, cblas_zher2};
  static constexpr Family hpr2{cblas_sspr2, cblas_dspr2, cblas_chpr2, cblas_zhpr2};
  static constexpr Family gemm{cblas_sgemm, cblas_dgemm, cblas_cgemm, cblas_zgemm};

  static CBLAS_TRANSPOSE code(Op op) {
    if (op == Op::none) return CblasNoTrans;
    return op == Op::transpose ? CblasTrans : CblasConjTrans;
  }
  static CBLAS_UPLO code(Triangle triangle) { return triangle == Triangle::lower ? CblasLower : CblasUpper; }
  static CBLAS_DIAG code(Diagonal diagonal) { return diagonal == Diagonal::unit ? CblasUnit : CblasNonUnit; }

  static void call_on_matrix(auto function, const auto&... arguments) {
    function(CblasColMajor, arguments...);
  }
  static void call_on_vectors(auto function, const auto&... arguments) { function(arguments...); }

  /// CBLAS returns real results, and stores complex ones.
  static void reduce(auto function, Address result, const auto&... arguments) {
    if constexpr (requires { function(arguments...); }) {
      decltype(function(arguments...))* target = result;
      *target = function(arguments...);
    } else {
      function(arguments..., result);
    }
  }

  void run(const BlasCall& call) override { call_blas(*this, call); }
};

}  // namespace

std::unique_ptr<Blas> make_cpu_blas() { return std::make_unique<OpenBlas>(); }

}  // namespace detail

void set_cpu_threads(int threads) {
  if (threads < 1) fail(ErrorCode::invalid_argument, "threads must be at least 1, not ", threads);
  openblas_set_num_threads(threads);
}

}  // namespace gradwire::linalg
