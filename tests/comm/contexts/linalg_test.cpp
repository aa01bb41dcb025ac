#include <cuda_runtime_api.h>

#include <string_view>

#include "comm/contexts/fixture.hpp"
#include "gradwire/linalg.hpp"
#include "linalg/cuda/lazy_load.hpp"

namespace gradwire {

/// Stands in for cuBLAS and cuSOLVER. Each function succeeds, and works on the current GPU.
void* linalg::detail::find_function(CudaLibrary /*library*/, const char* name) {
  const auto create = +[](void** handle) { return cudaMalloc(handle, 1); };
  const auto compute = +[] { return cudaStreamQuery(nullptr); };
  const std::string_view text = name;
  if (text.find("Create") != std::string_view::npos) return reinterpret_cast<void*>(create);
  if (text.find("Destroy") != std::string_view::npos) return reinterpret_cast<void*>(cudaFree);
  return reinterpret_cast<void*>(compute);
}

namespace test {

TEST_P(Contexts, OfLinearAlgebra) {
  const Buffer values = Buffer::zeros(named, DType::float32, 32);
  const Buffer pivots(named, DType::int64, 4);
  const linalg::Matrix a = linalg::matrix_of(values.view().slice(0, 16), 4, 4);
  const linalg::Matrix b = linalg::matrix_of(values.view().slice(16, 16), 4, 4);
  use_and_drop([&] {
    auto context = std::make_unique<linalg::Context>(named, nullptr);
    fill(*context, a, 1);
    transpose(*context, a, b);
    static_cast<void>(reduce(*context, linalg::Reduction::sum, a));
    gemm(*context, linalg::Op::none, linalg::Op::none, 1, a, a, 0, b);
    static_cast<void>(getrf(*context, a, pivots.view()));
    return context;
  });
}

}  // namespace test
}  // namespace gradwire
