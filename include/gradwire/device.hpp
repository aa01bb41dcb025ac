#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/error.hpp"  // Any call may throw it.

struct CUstream_st;

#pragma GCC visibility push(default)

namespace gradwire {

using Seconds = std::chrono::duration<double>;

/// The deadline of every wait that is not given another.
inline constexpr Seconds default_timeout{600};

[[nodiscard]] std::string_view version();

/// The CPU or one GPU. Calls run on the device that they are given, and restore the caller's current one.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return kind == Kind::cuda; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu" or "cuda:N".
[[nodiscard]] std::string name_of(Device device);

/// A borrowed stream: the same type as cudaStream_t. Null is CUDA's default stream. The CPU ignores streams
/// and has finished its work when a call returns.
using Stream = CUstream_st*;

/// Owns a stream that does not synchronise with the default one. On the CPU it holds null.
class OwnedStream {
 public:
  enum class Priority : std::uint8_t { normal, high };

  explicit OwnedStream(Device device, Priority priority = Priority::normal);
  OwnedStream(const OwnedStream&) = delete;
  OwnedStream& operator=(const OwnedStream&) = delete;
  ~OwnedStream();

  [[nodiscard]] Stream get() const { return stream_; }

 private:
  Stream stream_ = nullptr;
};

/// Waits for the work queued on `stream`. Throws ErrorCode::timeout past the deadline.
void synchronize(Device device, Stream stream, Seconds timeout = default_timeout);

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  ///< 90 for sm_90.
  std::int64_t memory_bytes = 0;
};

struct CudaInfo {
  int version = 0;  ///< 13000 for 13.0; 0 in a build without CUDA.
  int driver_version = 0;
  std::vector<GpuInfo> gpus;
  std::string why_unavailable;  ///< Empty exactly when there is a GPU.
};

/// Safe to call in any build, on any machine.
[[nodiscard]] CudaInfo cuda_info();

/// Throws ErrorCode::unavailable, with the reason, unless the device can be used.
void require_available(Device device);

enum class Simd : std::uint8_t { none, avx2 };

/// The widest instruction set that both this CPU and the codecs support. avx2 includes FMA, F16C and BMI2.
[[nodiscard]] Simd best_simd();
[[nodiscard]] std::string_view name_of(Simd simd);

}  // namespace gradwire

#pragma GCC visibility pop
