// Neither library promises to read an input only once, so the gradient is added in a pass of its own, by the
// floor's kernel. One selection then lists the hits, and takes the step from each as it is written. Scratch
// is allocated in the warm-up only.

#include <thrust/copy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/iterator/transform_output_iterator.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cub/device/device_select.cuh>

#include "cli/bench/machine.hpp"
#include "core/cuda/runtime.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::cli::bench {
namespace {

/// 0 where there is no hit.
struct EntryAt {
  const float* values;
  float threshold;

  __host__ __device__ int operator()(int index) const {
    const float value = values[index];
    const int entry = value > 0 ? index + 1 : -(index + 1);
    return fabsf(value) >= threshold ? entry : 0;
  }
};

struct IsHit {
  __host__ __device__ bool operator()(int entry) const { return entry != 0; }
};

struct TakeStep {
  float* values;
  float threshold;

  __host__ __device__ int operator()(int entry) const {
    values[abs(entry) - 1] -= entry > 0 ? threshold : -threshold;
    return entry;
  }
};

auto candidates(View values, float threshold) {
  return thrust::make_transform_iterator(thrust::counting_iterator<int>(0),
                                         EntryAt{values.as<float>(), threshold});
}

auto list_of(View entries, View values, float threshold) {
  return thrust::make_transform_output_iterator(entries.as<std::int32_t>(),
                                                TakeStep{values.as<float>(), threshold});
}

/// An allocator for Thrust that keeps one block, which is all that copy_if holds at a time.
struct Scratch {
  using value_type = char;

  Device device;
  Buffer block;

  char* allocate(std::size_t bytes) {
    const auto size = static_cast<std::int64_t>(bytes);
    if (size > block.size()) block = Buffer(device, DType::uint8, size);
    return static_cast<char*>(block.view().data);
  }

  void deallocate(char* /*data*/, std::size_t /*bytes*/) {}
};

class CubSelect final : public Baseline {
 public:
  explicit CubSelect(Machine& machine)
      : machine_(machine),
        scratch_{machine.device()},
        count_(Buffer::zeros(machine.device(), DType::int32, 1)) {}

  [[nodiscard]] std::string name() const override { return "cub::DeviceSelect"; }

  void encode(View values, ConstView gradient, float threshold, View entries) override {
    std::size_t bytes = 0;
    const auto select = [&](void* scratch) {
      gpu::check(cub::DeviceSelect::If(scratch, bytes, candidates(values, threshold),
                                       list_of(entries, values, threshold), count_.view().as<std::int32_t>(),
                                       values.size, IsHit{}, machine_.stream()),
                 "cub::DeviceSelect::If");
    };
    select(nullptr);
    void* scratch = scratch_.allocate(bytes);
    machine_.add(values, gradient);
    select(scratch);
  }

  [[nodiscard]] std::int64_t listed() override {
    std::int32_t count = 0;
    copy(count_.view(), view_of(&count, 1, Device::cpu()), machine_.stream());
    synchronize(machine_.device(), machine_.stream());
    return count;
  }

 private:
  Machine& machine_;
  Scratch scratch_;
  Buffer count_;
};

/// Its time includes a wait, because copy_if returns the count to the host.
class ThrustCopyIf final : public Baseline {
 public:
  explicit ThrustCopyIf(Machine& machine) : machine_(machine), scratch_{machine.device()} {}

  [[nodiscard]] std::string name() const override { return "thrust::copy_if"; }

  void encode(View values, ConstView gradient, float threshold, View entries) override {
    const auto first = candidates(values, threshold);
    const auto list = list_of(entries, values, threshold);
    machine_.add(values, gradient);
    const auto end = thrust::copy_if(thrust::cuda::par_nosync(scratch_).on(machine_.stream()), first,
                                     first + values.size, list, IsHit{});
    listed_ = end - list;
  }

  [[nodiscard]] std::int64_t listed() override { return listed_; }

 private:
  Machine& machine_;
  Scratch scratch_;
  std::int64_t listed_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Baseline>> make_cuda_baselines(Machine& machine) {
  std::vector<std::unique_ptr<Baseline>> baselines;
  baselines.push_back(std::make_unique<CubSelect>(machine));
  baselines.push_back(std::make_unique<ThrustCopyIf>(machine));
  return baselines;
}

}  // namespace gradwire::cli::bench
