#include "encode/nd4j/backend.hpp"

#include <algorithm>

#include "core/cuda/launch.cuh"
#include "encode/nd4j/cuda/decode_kernel.cuh"
#include "encode/nd4j/cuda/encode_kernels.cuh"
#include "gradwire/buffer.hpp"

namespace gradwire::nd4j::gpu {
namespace {

using gradwire::gpu::DeviceScope;
using gradwire::gpu::launch;
using gradwire::gpu::preload;

template <class T, class G>
void preload_encoder() {
  preload(peak_kernel<T, G>);
  preload(mark_kernel<T, G>);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::int64_t largest, Report& report, Device device)
      : report_(&report),
        device_(device),
        marks_(device, DType::int32, std::int64_t{chunks_of(largest)} * chunk_words),
        tile_hits_(device, DType::int32, std::int64_t{chunks_of(largest)} * chunk_tiles),
        chunk_offsets_(device, DType::int32, chunks_of(largest)),
        peak_(device, DType::float64, 1) {
    const DeviceScope scope(device);
    gradwire::gpu::check(
        cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device.index),
        "counting multiprocessors");
    for (const DType dtype : {DType::float32, DType::float64, DType::float16, DType::bfloat16}) {
      with_value_type(dtype, [](auto type) {
        using T = decltype(type);
        preload_encoder<T, T>();
        preload(list_kernel<T>);
        preload(decode_kernel<T>);
      });
    }
    preload_encoder<float, Float16>();
    preload_encoder<float, BFloat16>();
    preload(scan_kernel);
  }

  void encode(const Encoding& job, Stream stream) override {
    const DeviceScope scope(device_);
    const Scratch scratch{static_cast<Word*>(marks_.view().data), static_cast<Word*>(tile_hits_.view().data),
                          static_cast<Word*>(chunk_offsets_.view().data),
                          static_cast<unsigned long long*>(peak_.view().data)};
    const int chunks = chunks_of(job.elements);
    const int tiles = chunks * chunk_tiles;
    job.with_types([&](auto value_type, auto gradient_type) {
      using T = decltype(value_type);
      using G = decltype(gradient_type);
      if (job.is_relative()) {
        zero(peak_.view(), stream);
        launch(peak_kernel<T, G>, {std::min(tiles, 16 * multiprocessors_), tile_threads}, stream, job,
               scratch);
      }
      launch(mark_kernel<T, G>, {tiles, tile_threads}, stream, job, scratch);
      launch(scan_kernel, {1, scan_threads}, stream, job, scratch, report_);
      if (job.writes_list()) launch(list_kernel<T>, {chunks, tile_threads}, stream, job, scratch);
    });
  }

  void decode(const Decoding& job, Stream stream) override {
    const DeviceScope scope(device_);
    const std::int64_t tiles = (job.elements / tile_elements) + 1;
    const std::int64_t resident =
        std::min<std::int64_t>(tiles, decode_blocks_per_multiprocessor * multiprocessors_);
    // Many short blocks stream best, but cost more where a launch finds a short list or nothing to do.
    const bool bitmap_first = job.takes_bitmaps && job.sizes[0] >= header_words + bitmap_words(job.elements);
    with_value_type(job.target_type, [&](auto type) {
      for (int message = 0; message < (job.takes_lists ? job.count : 1); ++message) {
        const std::int64_t blocks = message == 0 && bitmap_first ? std::max(tiles / 2, resident) : resident;
        launch(decode_kernel<decltype(type)>, {blocks, tile_threads}, stream, job, message, report_);
      }
    });
  }

 private:
  Report* report_;
  Device device_;
  int multiprocessors_ = 0;
  Buffer marks_;
  Buffer tile_hits_;
  Buffer chunk_offsets_;
  Buffer peak_;
};

}  // namespace
}  // namespace gradwire::nd4j::gpu

namespace gradwire::nd4j {

std::unique_ptr<Backend> make_cuda_backend(std::int64_t largest, Report& report, Device device) {
  return std::make_unique<gpu::CudaBackend>(largest, report, device);
}

}  // namespace gradwire::nd4j
