#include <cuda_pipeline.h>

#include "core/cuda/launch.cuh"
#include "share/shaping/passes.hpp"

namespace gradwire::shaping {
namespace {

struct ThreadBlock {
  [[nodiscard]] __device__ int lane() const { return static_cast<int>(threadIdx.x); }
  template <int Floats>
  __device__ void start_copy(const float* from, float* to) const {
    __pipeline_memcpy_async(to, from, Floats * sizeof(float));
  }
  __device__ void barrier() const {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
  }
  [[nodiscard]] __device__ float* partial_sums() const {
    alignas(16) __shared__ float sums[team_lanes];
    return sums;
  }
};

/// With 4 blocks on a multiprocessor, these two passes would spill more registers.
template <class Kind>
constexpr int resident_blocks = std::is_same_v<Kind, Subtract> || std::is_same_v<Kind, Restore> ? 3 : 4;

template <class Kind>
__global__ void __launch_bounds__(team_lanes, resident_blocks<Kind>)
    pass_kernel(const __grid_constant__ Kind pass, const Job* jobs) {
  __shared__ typename Kind::Scratch scratch;
  const Job job = jobs[blockIdx.x];
  gpu::wait_for_previous_kernel();
  pass(LaneTeam<ThreadBlock>{}, scratch, job);
}

template <class... Kinds>
void preload_all(const std::variant<Kinds...>* /*kinds*/) {
  (gpu::preload(pass_kernel<Kinds>), ...);
}

class CudaRunner final : public Runner {
 public:
  explicit CudaRunner(Device device) : device_(device) {
    const gpu::DeviceScope scope(device);
    preload_all(static_cast<Pass*>(nullptr));
  }

  void run(const Pass& pass, std::span<const Job> jobs, Stream stream) const override {
    const gpu::DeviceScope scope(device_);
    std::visit(
        [&](const auto& chosen) {
          gpu::launch_early<pass_kernel<std::decay_t<decltype(chosen)>>>(
              device_, {std::ssize(jobs), team_lanes}, stream, chosen, jobs.data());
        },
        pass);
  }

 private:
  Device device_;
};

}  // namespace

std::shared_ptr<const Runner> make_cuda_runner(Device device) { return std::make_shared<CudaRunner>(device); }

}  // namespace gradwire::shaping
