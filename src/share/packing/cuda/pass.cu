#include "share/packing/pass.hpp"

#include "core/cuda/launch.cuh"
#include "core/four.hpp"
#include "encode/cuda/warp.cuh"

namespace gradwire::packing {
namespace {

constexpr int block_threads = 32 * chunk_tiles;

/// A warp holds a tile in its registers, in groups of 4 values.
class WarpLanes {
 public:
  __device__ explicit WarpLanes(int count) : count_(count) {}

  __device__ void read(const float* from) {
    each_group([&](int group, int at) { values_[group] = *reinterpret_cast<const Four<float>*>(from + at); });
  }

  __device__ void write(float* to) const {
    each_group([&](int group, int at) { values_[group].store(to + at); });
  }

  __device__ void unpack(const Code* codes, float unit) {
    combine(codes, [&](float /*value*/, Code code) { return value_of(code, unit); });
  }

  __device__ void blend(Blend weights, const Code* before, float unit) {
    combine(before, [&](float value, Code code) { return weights.of(value, value_of(code, unit)); });
  }

  [[nodiscard]] __device__ native::Word largest_bits() const {
    native::Word largest = 0;
    each_group([&](int group, int /*at*/) {
      for (const float value : values_[group].values) largest = max(largest, magnitude_bits(value));
    });
    return native::gpu::warp_max(largest);
  }

  __device__ void pack(Code* codes, float inverse_unit) const {
    each_group([&](int group, int at) {
      Four<Code> four;
      for (int item = 0; item < 4; ++item)
        four.values[item] = code_of(values_[group].values[item], inverse_unit);
      four.store(codes + at);
    });
  }

  [[nodiscard]] __device__ static bool is_last_to_need_tile() {
    __syncwarp();
    return native::gpu::lane_index() == 0;
  }

 private:
  static constexpr int groups = tile_elements / (32 * 4);

  template <class Body>
  __device__ void each_group(Body body) const {
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      const int at = 4 * ((32 * group) + native::gpu::lane_index());
      if (at < count_) body(group, at);
    }
  }

  /// All loads go first, so that they are in flight together.
  template <class Combine>
  __device__ void combine(const Code* codes, Combine with) {
    Four<Code> loaded[groups]{};
    each_group([&](int group, int at) { loaded[group] = *reinterpret_cast<const Four<Code>*>(codes + at); });
#pragma unroll
    for (int group = 0; group < groups; ++group) {
      for (int item = 0; item < 4; ++item)
        values_[group].values[item] = with(values_[group].values[item], loaded[group].values[item]);
    }
  }

  int count_;
  Four<float> values_[groups]{};
};

__global__ void __launch_bounds__(block_threads) packing_kernel(const Pass pass) {
  gpu::wait_for_previous_kernel();
  for (std::int64_t chunk = blockIdx.x; chunk < pass.count; chunk += gridDim.x)
    pass.run<WarpLanes>(pass.chunks[chunk], native::gpu::warp_index());
}

}  // namespace

void preload_on_gpu(Device device) {
  const gpu::DeviceScope scope(device);
  gpu::preload(packing_kernel);
}

void run_on_gpu(Device device, const Pass& pass, Stream stream) {
  // Most blends move no values, so a limit on the blocks keeps that launch cheap.
  constexpr std::int64_t max_blocks = 4096;
  const gpu::DeviceScope scope(device);
  gpu::launch_early<packing_kernel>(device, {std::min(pass.count, max_blocks), block_threads}, stream, pass);
}

}  // namespace gradwire::packing
