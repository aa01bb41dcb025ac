#include "core/cuda/launch.cuh"
#include "share/ops/launch.hpp"

namespace gradwire::gpu {
namespace {

constexpr int block_threads = 256;
constexpr int thread_loads = 8;
constexpr int block_elements = block_threads * thread_loads;

/// The ranges that one launch serves. They travel as kernel arguments, which hold 4 KB.
struct Batch {
  static constexpr int max_ranges = 96;

  struct Entry {
    void* data;
    std::int64_t elements;
    std::int64_t flat;
    std::int64_t residual_at;
    int first_block;
    DType dtype;
  };

  Entry entries[max_ranges];
  int count = 0;
  int blocks = 0;

  [[nodiscard]] __device__ const Entry& entry_of(int block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (entries[middle].first_block <= block ? low : high) = middle;
    }
    return entries[low];
  }
};

template <class Op>
__global__ void __launch_bounds__(block_threads)
    element_kernel(const __grid_constant__ Batch batch, const Op op) {
  if (is_idle(op)) return;
  const Batch::Entry entry = batch.entry_of(static_cast<int>(blockIdx.x));
  const std::int64_t first = ((std::int64_t{blockIdx.x} - entry.first_block) * block_elements) + threadIdx.x;
  with_gradient_type(entry.dtype, [&](auto type) {
    auto* data = static_cast<decltype(type)*>(entry.data);
    // All loads go before any store that might alias them, so that they are in flight together.
    float values[thread_loads]{};
#pragma unroll
    for (int load = 0; load < thread_loads; ++load) {
      const std::int64_t index = first + (load * block_threads);
      if (Op::reads && index < entry.elements) values[load] = widen(data[index]);
    }
#pragma unroll
    for (int load = 0; load < thread_loads; ++load) {
      const std::int64_t index = first + (load * block_threads);
      if (index >= entry.elements) continue;
      if constexpr (Op::reads) {
        if (magnitude_bits(values[load]) >= op.limit_bits) {
          values[load] = 0;
          op.status->not_finite = 1;
        }
      }
      values[load] = op(values[load], entry.flat + index, entry.residual_at + index);
    }
#pragma unroll
    for (int load = 0; load < thread_loads; ++load) {
      const std::int64_t index = first + (load * block_threads);
      if (Op::writes && index < entry.elements) data[index] = narrow<decltype(type)>(values[load]);
    }
  });
}

/// It runs as one block.
template <class Op>
__global__ void control_kernel(const Op op) {
  wait_for_previous_kernel();
  for (int sweep = 0; sweep < Op::sweeps; ++sweep) {
    for (auto index = static_cast<int>(threadIdx.x); index < op.count;
         index += static_cast<int>(blockDim.x)) {
      op(sweep, index);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(block_threads) blend_kernel(const BlendOp op) {
  constexpr int loads = 4;
  for (std::int64_t index = blockIdx.x; index < op.count; index += gridDim.x) {
    const BlendChunk chunk = op.chunks[index];
    const ResultUse use = op.use_of(chunk);
    if (!use.has_work()) continue;
    const bool changes = use.swaps || use.next.changes();
    auto* values = reinterpret_cast<float4*>(op.values + chunk.first);
    auto* before = reinterpret_cast<float4*>(op.before + chunk.first);
    const int groups = chunk.elements / 4;
    for (auto first = static_cast<int>(threadIdx.x); first < groups; first += loads * block_threads) {
      float4 now[loads]{};
      float4 then[loads]{};
#pragma unroll
      for (int load = 0; load < loads; ++load) {
        const int group = first + (load * block_threads);
        if (group < groups) now[load] = values[group];
        if (group < groups && changes) then[load] = before[group];
      }
#pragma unroll
      for (int load = 0; load < loads; ++load) {
        const int group = first + (load * block_threads);
        if (group >= groups) continue;
        use.apply(now[load].x, then[load].x);
        use.apply(now[load].y, then[load].y);
        use.apply(now[load].z, then[load].z);
        use.apply(now[load].w, then[load].w);
        if (changes) values[group] = now[load];
        if (use.swaps || use.saves) before[group] = then[load];
      }
    }
  }
}

template <class... Element, class... Control>
void preload_all(const std::variant<Element...>* /*kinds*/, const std::variant<Control...>* /*kinds*/) {
  (preload(element_kernel<Element>), ...);
  (preload(control_kernel<Control>), ...);
  preload(blend_kernel);
}

}  // namespace

void preload_ops(Device device) {
  const DeviceScope scope(device);
  preload_all(static_cast<ElementOp*>(nullptr), static_cast<ControlOp*>(nullptr));
}

void launch_op(Device device, const ElementOp& op, std::span<const ViewRange> ranges,
               std::span<const View> views, Stream stream) {
  const DeviceScope scope(device);
  Batch batch{};
  for (const ViewRange& range : ranges) {
    const View view = range.in(views);
    batch.entries[batch.count++] = {view.data,         view.size,    range.flat,
                                    range.residual_at, batch.blocks, view.dtype};
    batch.blocks += static_cast<int>((view.size + block_elements - 1) / block_elements);
    if (batch.count < Batch::max_ranges && &range != &ranges.back()) continue;
    std::visit(
        [&](const auto& chosen) {
          launch(element_kernel<std::decay_t<decltype(chosen)>>, {batch.blocks, block_threads}, stream, batch,
                 chosen);
        },
        op);
    batch.count = 0;
    batch.blocks = 0;
  }
}

void launch_op(Device device, const ControlOp& op, Stream stream) {
  const DeviceScope scope(device);
  std::visit(
      [&](const auto& chosen) {
        const int threads = std::clamp(int{chosen.count}, 1, int{block_threads});
        launch_early<control_kernel<std::decay_t<decltype(chosen)>>>(device, {1, threads}, stream, chosen);
      },
      op);
}

void launch_op(Device device, const BlendOp& op, Stream stream) {
  // After a finite step there is nothing to blend, so a limit on the blocks keeps that launch cheap.
  constexpr std::int64_t max_blocks = 4096;
  const DeviceScope scope(device);
  launch(blend_kernel, {std::min(op.count, max_blocks), block_threads}, stream, op);
}

}  // namespace gradwire::gpu
