#include "core/cuda/launch.cuh"
#include "share/nd4j/ops.hpp"

namespace gradwire::gpu {
namespace {

constexpr int block_threads = 256;
constexpr int warp_threads = 32;

/// All lanes of a warp call it.
template <class T>
__device__ void add_over_warp(T value, T* total) {
  for (int distance = warp_threads / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xFFFFFFFFU, value, distance);
  }
  if (threadIdx.x % warp_threads == 0 && value != 0) atomicAdd(total, value);
}

template <class Op, class T>
__global__ void tally_kernel(std::int64_t count, Op op, Tally* total) {
  Tally mine;
  const std::int64_t stride = std::int64_t{gridDim.x} * block_threads;
  for (auto index = (std::int64_t{blockIdx.x} * block_threads) + threadIdx.x; index < count;
       index += stride) {
    op.template at<T>(index, mine);
  }
  add_over_warp(mine.hits, &total->hits);
  add_over_warp(mine.half_hits, &total->half_hits);
  add_over_warp(mine.not_finite, &total->not_finite);
  add_over_warp(mine.squares, &total->squares);
}

}  // namespace

template <class Op>
void tally_elements(Device device, std::int64_t count, const Op& op, Tally* total, Stream stream) {
  // Enough to fill a GPU, and few enough that the atomic additions cost nothing.
  constexpr std::int64_t max_blocks = 2048;
  const DeviceScope scope(device);
  const Grid grid = strided_grid(count, block_threads, max_blocks);
  with_gradient_type(
      op.dtype, [&](auto type) { launch(tally_kernel<Op, decltype(type)>, grid, stream, count, op, total); });
}

template void tally_elements(Device, std::int64_t, const SurveyGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const DropGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const ClipResidual&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const SumSquares&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const WriteResult&, Tally*, Stream);

}  // namespace gradwire::gpu
