#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/overlap.cuh"
#include "linalg/kernels/pack.hpp"

// A change of layout through shared memory, so that a warp reads and writes whole cache lines.
namespace gradwire::linalg::detail {

inline constexpr int transpose_warps = 8;

template <class T>
inline constexpr int transpose_side = sizeof(T) == 4 ? 64 : 32;

/// `a` is contiguous across lines, and `out` along them.
template <class T>
__global__ void __launch_bounds__(32 * transpose_warps)
    transpose_kernel(Extent extent, unsigned tiles_across, const T* a, std::int64_t a_step, T* out,
                     std::int64_t out_line_stride) {
  constexpr int side = transpose_side<T>;
  __shared__ T tile[side][side + 1];  // The spare column spreads a column over the banks.

  const std::int64_t first_line = std::int64_t{blockIdx.x / tiles_across} * side;
  const std::int64_t first_position = std::int64_t{blockIdx.x % tiles_across} * side;
  const auto lines = static_cast<int>(min(extent.lines - first_line, std::int64_t{side}));
  const auto positions = static_cast<int>(min(extent.length - first_position, std::int64_t{side}));
  a += (first_position * a_step) + first_line;
  out += (first_line * out_line_stride) + first_position;
  const auto for_my_elements = [](auto body) {
#pragma unroll
    for (int outer = 0; outer < side; outer += transpose_warps) {
#pragma unroll
      for (int inner = 0; inner < side; inner += 32) {
        body(outer + static_cast<int>(threadIdx.x / 32), inner + static_cast<int>(threadIdx.x % 32));
      }
    }
  };

  gpu::wait_for_previous_kernel();
  gpu::let_next_kernel_start();
  T loaded[side * side / (32 * transpose_warps)];
  int count = 0;
  // Past the edge it reads the edge again: without branches, all of a thread's loads are in flight at once.
  for_my_elements([&](int position, int line) {
    loaded[count++] = a[(min(position, positions - 1) * a_step) + min(line, lines - 1)];
  });
  count = 0;
  for_my_elements([&](int position, int line) { tile[position][line] = loaded[count++]; });
  __syncthreads();
  for_my_elements([&](int line, int position) {
    if (position < positions && line < lines) out[(line * out_line_stride) + position] = tile[position][line];
  });
}

inline bool is_plain_transpose(const MapCall& call) {
  const Copying& copying = call.copying;
  return call.kind == MapCall::Kind::copy && !(copying.conjugate || copying.scale || copying.hermitian) &&
         call.a.data != nullptr && call.a.line_stride == 1 && call.out.step == 1 &&
         std::min(call.extent.lines, call.extent.length) >= 32 && !is_complex(call.dtype);
}

inline void queue_transpose(const MapCall& call, Stream stream, bool overlaps) {
  with_real_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    const auto tiles = [](std::int64_t length) { return ((length - 1) / transpose_side<T>)+1; };
    gpu::launch(transpose_kernel<T>,
                {.blocks = tiles(call.extent.lines) * tiles(call.extent.length),
                 .threads = 32 * transpose_warps,
                 .overlaps = overlaps},
                stream, call.extent, static_cast<unsigned>(tiles(call.extent.length)),
                Strided<T>(call.a).data, call.a.step, Strided<T>(call.out).data, call.out.line_stride);
  });
}

}  // namespace gradwire::linalg::detail
