// Times the codec on the GPU beside its floors: `r += g` for encoding, and a fill for decoding.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

#include "core/cuda/launch.cuh"
#include "gradwire/buffer.hpp"
#include "gradwire/codec.hpp"

namespace gradwire {
namespace {

constexpr std::int64_t elements = std::int64_t{1} << 27;
constexpr int threads = 256;

__device__ float normal(std::uint64_t key) {
  key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9U;
  key = (key ^ (key >> 27)) * 0x94D049BB133111EBU;
  key ^= key >> 31;
  const float radius = sqrtf(-2 * logf(static_cast<float>((key >> 40) + 1) * 0x1p-24F));
  return radius * cospif(static_cast<float>(key & 0xFFFFFFU) * 0x1p-23F);
}

__device__ std::int64_t thread_index() { return (std::int64_t{blockIdx.x} * threads) + threadIdx.x; }

/// Gaussian, times a log-normal factor for each row of 384.
__global__ void generate(float* values, float row_sigma, std::uint64_t seed) {
  constexpr std::uint64_t spread = 0x9E3779B97F4A7C15U;
  const std::int64_t index = thread_index();
  values[index] =
      normal(((seed * elements) + index + 1) * spread) * expf(row_sigma * normal(~(index / 384) * spread));
}

__global__ void add(float4* sums, const float4* values) {
  const float4 sum = sums[thread_index()];
  const float4 value = values[thread_index()];
  sums[thread_index()] = {sum.x + value.x, sum.y + value.y, sum.z + value.z, sum.w + value.w};
}

__global__ void fill(float4* values) { values[thread_index()] = {1, 2, 3, 4}; }

__global__ void count_wrong(const float* gradient, const float* decoded, const float* residual, int* wrong) {
  const std::int64_t index = thread_index();
  const float error = fabsf(decoded[index] + residual[index] - gradient[index]);
  if (!(error <= 1e-6F * fabsf(gradient[index]))) atomicAdd(wrong, 1);
}

/// The median of 21 runs after 5, in milliseconds. `prepare` is not timed.
template <class Prepare, class Work>
float time_ms(Prepare prepare, Work work) {
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  gpu::check(cudaEventCreate(&start), "cudaEventCreate");
  gpu::check(cudaEventCreate(&stop), "cudaEventCreate");
  std::vector<float> times(26);
  for (float& time : times) {
    prepare();
    gpu::check(cudaEventRecord(start), "cudaEventRecord");
    work();
    gpu::check(cudaEventRecord(stop), "cudaEventRecord");
    synchronize(Device::cuda(), nullptr);
    gpu::check(cudaEventElapsedTime(&time, start, stop), "cudaEventElapsedTime");
  }
  cudaEventDestroy(start);
  cudaEventDestroy(stop);
  std::sort(times.begin() + 5, times.end());
  return times[15];
}

bool run(const char* data, float row_sigma, double bits) {
  const Device device = Device::cuda();
  const Buffer gradient(device, DType::float32, elements);
  const Buffer result = Buffer::zeros(device, DType::float32, elements);
  const Buffer wrong = Buffer::zeros(device, DType::int32, 1);
  auto* values = gradient.view().as<float>();
  auto* results = result.view().as<float>();
  const ConstView source = gradient.view();
  const View target = result.view();
  const gpu::Grid each{elements / threads, threads};
  const gpu::Grid each_four{elements / threads / 4, threads};
  std::uint64_t seed = 0;
  const auto renew = [&] { gpu::launch(generate, each, nullptr, values, row_sigma, seed++); };

  const std::vector<TensorSpec> tensors{{"weight", elements}};
  const std::int64_t bytes = Codec(device, tensors, {.bits = bits}).message_bytes();
  const Buffer messages(device, DType::uint8, 8 * bytes);
  for (int rank = 0; rank < 8; ++rank) {
    Codec codec(device, tensors, {.bits = bits});
    const View message = messages.view().slice(rank * bytes, bytes);
    renew();
    codec.encode({&source, 1}, message, nullptr);
    codec.decode(message, {&target, 1}, 1, nullptr);
    gpu::launch(count_wrong, each, nullptr, values, results, codec.residual(0).as<float>(),
                wrong.view().as<int>());
    synchronize(device, nullptr);
  }

  Codec codec(device, tensors, {.bits = bits});
  auto* result_groups = reinterpret_cast<float4*>(results);
  const float fill_ms = time_ms(renew, [&] { gpu::launch(fill, each_four, nullptr, result_groups); });
  const auto decode_ms = [&](int count) {
    return time_ms(renew,
                   [&] { codec.decode(messages.view().slice(0, count * bytes), {&target, 1}, 1, nullptr); });
  };
  const float two_ms = decode_ms(2);
  const float eight_ms = decode_ms(8);
  const float add_ms = time_ms(
      renew, [&] { gpu::launch(add, each_four, nullptr, result_groups, reinterpret_cast<float4*>(values)); });
  const float encode_ms =
      time_ms(renew, [&] { codec.encode({&source, 1}, messages.view().slice(0, bytes), nullptr); });
  const CodecStats stats = codec.stats(nullptr);
  const bool verified =
      *Buffer::copy_of(wrong.view(), Device::cpu()).view().as<int>() == 0 && stats.slot_fill > 0.5;
  std::printf(
      "%-8s %5.3f bits: encode %.3f ms, %.2fx of %.3f; decode of 2 %.2fx, of 8 %.2fx of %.3f; density %.3f, "
      "fill %.2f, deferred %.3f, %s\n",
      data, bits, encode_ms, encode_ms / add_ms, add_ms, two_ms / fill_ms, eight_ms / fill_ms, fill_ms,
      stats.density, stats.slot_fill,
      static_cast<double>(stats.deferred_tiles) * 4096 / static_cast<double>(stats.steps * elements),
      verified ? "verified" : "WRONG");
  return verified;
}

}  // namespace
}  // namespace gradwire

int main() {
  try {
    bool verified = true;
    for (const double bits : {1.0, 0.125}) {
      verified &= gradwire::run("gaussian", 0, bits);
      verified &= gradwire::run("rows", 0.7F, bits);
    }
    return verified ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
