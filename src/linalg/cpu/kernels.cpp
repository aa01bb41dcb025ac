#include <algorithm>
#include <array>

#include "linalg/kernels/fold.hpp"
#include "linalg/kernels/map.hpp"

namespace gradwire::linalg::detail {
namespace {

// A band of columns at a time, so that either layout uses whole cache lines.
template <class T>
void sum_in_bands(Extent extent, Strided<T> a, Strided<T> out) {
  constexpr std::int64_t band = 64;
  for (std::int64_t first = 0; first < extent.length; first += band) {
    const std::int64_t width = std::min(band, extent.length - first);
    std::array<double, band> sums{};
    for (std::int64_t row = 0; row < extent.lines; ++row) {
      for (std::int64_t i = 0; i < width; ++i) sums[i] += a(row, first + i);
    }
    for (std::int64_t i = 0; i < width; ++i) out(0, first + i) = static_cast<T>(sums[i]);
  }
}

class CpuKernels final : public Kernels {
 public:
  void map(const MapCall& call) override {
    with_map(call, [](const auto& map) { map.run_in_order(); });
  }

  void fold(const FoldCall& call, Workspace& /*workspace*/) override {
    with_fold(call, [](const auto& fold) { fold.finish(fold.share(0, 1)); });
  }

  void sum_columns(const SumColumnsCall& call) override {
    with_real_type(call.dtype, [&]<class T>(T /*type*/) {
      sum_in_bands(call.extent, Strided<T>(call.a), Strided<T>(call.out));
    });
  }
};

}  // namespace

std::unique_ptr<Kernels> make_cpu_kernels() { return std::make_unique<CpuKernels>(); }

}  // namespace gradwire::linalg::detail
