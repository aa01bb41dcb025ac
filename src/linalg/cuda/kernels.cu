#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system_error.h>

#include <cub/block/block_reduce.cuh>

#include "core/cuda/launch.cuh"
#include "core/cuda/overlap.cuh"
#include "core/fail.hpp"
#include "gradwire/buffer.hpp"
#include "linalg/cuda/transpose.cuh"
#include "linalg/kernels/fold.hpp"
#include "linalg/kernels/map.hpp"

namespace gradwire::linalg::detail {
namespace {

// With four packs a thread, a multiprocessor has 64 KiB of loads in flight.
constexpr int fold_threads = 512;
constexpr int fold_blocks_per_multiprocessor = 2;
constexpr int tiles_threads = 256;

template <class AnyFold>
struct Join {
  __device__ double operator()(double a, double b) const { return AnyFold::join(a, b); }
};

/// It takes one launch: the block that ends last joins the totals of all, in an order that does not depend on
/// which it is. Thrust's reductions would bring the result to the host, and wait without a deadline.
template <class AnyFold>
__global__ void __launch_bounds__(fold_threads, fold_blocks_per_multiprocessor)
    fold_kernel(const AnyFold fold, volatile double* totals, unsigned* ended) {
  using BlockReduce = cub::BlockReduce<double, fold_threads>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ bool is_last;

  gpu::wait_for_previous_kernel();
  gpu::let_next_kernel_start();
  const double mine = fold.share((std::int64_t{blockIdx.x} * fold_threads) + threadIdx.x,
                                 std::int64_t{gridDim.x} * fold_threads);
  const double of_block = BlockReduce(storage).Reduce(mine, Join<AnyFold>{});
  if (threadIdx.x == 0) {
    totals[blockIdx.x] = of_block;
    __threadfence();
    // The count wraps to 0, ready for the next launch.
    is_last = atomicInc(ended, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  double total = AnyFold::identity;
  for (unsigned block = threadIdx.x; block < gridDim.x; block += fold_threads) {
    total = AnyFold::join(total, double{totals[block]});
  }
  total = BlockReduce(storage).Reduce(total, Join<AnyFold>{});
  if (threadIdx.x == 0) fold.finish(total);
}

/// For operands with gaps or of mixed layouts, where it is up to 12% faster than Thrust's loop.
template <class AnyMap>
__global__ void __launch_bounds__(tiles_threads) tiles_kernel(const AnyMap map, std::int64_t tasks) {
  gpu::wait_for_previous_kernel();
  gpu::let_next_kernel_start();
  const std::int64_t task = (std::int64_t{blockIdx.x} * tiles_threads) + threadIdx.x;
  if (task < tasks) map.run_in_tiles(task);
}

template <class T>
struct SumColumn {
  std::int64_t rows;
  Strided<T> a;
  Strided<T> out;

  __device__ void operator()(std::int64_t column) const {
    double sum = 0;
#pragma unroll 8
    for (std::int64_t row = 0; row < rows; ++row) sum += a(row, column);
    out(0, column) = static_cast<T>(sum);
  }
};

class CudaKernels final : public Kernels {
 public:
  CudaKernels(Device device, Stream stream)
      : device_(device), stream_(stream), ended_(Buffer::zeros(device, DType::uint32, 1)) {
    gpu::check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index),
               "cudaDeviceGetAttribute");
    const gpu::DeviceScope scope(device);
    can_overlap_ = gpu::preload(fold_kernel<Fold<float, FoldCall::Kind::sum>>).ptxVersion >= 90;
  }

  void map(const MapCall& call) override {
    const gpu::DeviceScope device(device_);
    if (is_plain_transpose(call)) {
      queue_transpose(call, stream_, can_overlap_);
      return;
    }
    with_map(call, [&](auto map) {
      if (call.extent.lines == 1) return for_each_index(map.tasks(), map);
      gpu::launch(tiles_kernel<decltype(map)>,
                  {.blocks = (map.tasks() + tiles_threads - 1) / tiles_threads,
                   .threads = tiles_threads,
                   .overlaps = can_overlap_},
                  stream_, map, map.tasks());
    });
  }

  void fold(const FoldCall& call, Workspace& workspace) override {
    const gpu::DeviceScope device(device_);
    const std::int64_t most_blocks = fold_blocks_per_multiprocessor * multiprocessors_;
    Workspace::Scope scope(workspace);
    const View totals = scope.allocate(DType::float64, most_blocks).view();
    with_fold(call, [&](auto fold) {
      using AnyFold = decltype(fold);
      const std::int64_t blocks = (fold.packs() / (fold_threads * AnyFold::packs_in_flight)) + 1;
      gpu::launch(
          fold_kernel<AnyFold>,
          {.blocks = std::min(blocks, most_blocks), .threads = fold_threads, .overlaps = can_overlap_},
          stream_, fold, totals.as<double>(), ended_.view().as<unsigned>());
    });
  }

  void sum_columns(const SumColumnsCall& call) override {
    with_real_type(call.dtype, [&](auto type) {
      using T = decltype(type);
      for_each_index(call.extent.length,
                     SumColumn<T>{call.extent.lines, Strided<T>(call.a), Strided<T>(call.out)});
    });
  }

 private:
  // for_each needs no temporary storage, and under par_nosync it does not wait.
  template <class Body>
  void for_each_index(std::int64_t count, const Body& body) const {
    const gpu::DeviceScope device(device_);
    try {
      thrust::for_each_n(thrust::cuda::par_nosync.on(stream_), thrust::counting_iterator<std::int64_t>(0),
                         count, body);
    } catch (const thrust::system_error& error) {
      fail(ErrorCode::device, "an element-wise kernel failed: ", error.what());
    }
  }

  Device device_;
  Stream stream_;
  Buffer ended_;
  int multiprocessors_ = 0;
  bool can_overlap_ = false;
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels(Device device, Stream stream) {
  return std::make_unique<CudaKernels>(device, stream);
}

}  // namespace gradwire::linalg::detail
