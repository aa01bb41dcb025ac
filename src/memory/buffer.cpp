#include "gradwire/buffer.hpp"

#include <atomic>
#include <cstdlib>
#include <limits>
#include <utility>

#include "core/fail.hpp"
#include "memory/gpu_memory.hpp"

namespace gradwire {
namespace {

std::atomic<std::int64_t> allocations{0};

std::shared_ptr<void> allocate_host(Device /*device*/, std::size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, Buffer::alignment, bytes) != 0) {
    fail(ErrorCode::out_of_memory, "allocating ", bytes, " bytes on the CPU failed: out of memory");
  }
  return {data, &std::free};
}

using Allocator = std::shared_ptr<void> (*)(Device, std::size_t);

std::shared_ptr<void> allocate(Allocator allocator, Device device, DType dtype, std::int64_t size) {
  const auto element = static_cast<std::int64_t>(size_of(dtype));
  if (size < 0 || size > std::numeric_limits<std::int64_t>::max() / element) {
    fail(ErrorCode::invalid_argument, "a buffer cannot hold ", size, " ", name_of(dtype), " elements");
  }
  require_available(device);
  if (size == 0) return nullptr;
  ++allocations;
  return allocator(device, static_cast<std::size_t>(size * element));
}

}  // namespace

Buffer::Buffer(Device device, DType dtype, std::int64_t size)
    : owner_(allocate(device.is_cuda() ? gpu::allocate : allocate_host, device, dtype, size)),
      view_{owner_.get(), size, dtype, device} {}

Buffer::Buffer(Buffer&& other) noexcept
    : owner_(std::move(other.owner_)), view_(std::exchange(other.view_, {})) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  owner_ = std::move(other.owner_);
  view_ = std::exchange(other.view_, {});
  return *this;
}

Buffer Buffer::pinned(Device gpu, DType dtype, std::int64_t size) {
  if (!gpu.is_cuda()) fail(ErrorCode::invalid_argument, "pinned memory needs a GPU, not ", name_of(gpu));
  auto owner = allocate(gpu::allocate_pinned, gpu, dtype, size);
  const View view{owner.get(), size, dtype, Device::cpu()};
  return {std::move(owner), view};
}

Buffer Buffer::on_host(Device device, DType dtype, std::int64_t size) {
  return device.is_cuda() ? pinned(device, dtype, size) : Buffer(device, dtype, size);
}

Buffer Buffer::borrowed(View view, std::shared_ptr<void> owner) {
  if (view.size < 0 || (view.data == nullptr && view.size > 0)) {
    fail(ErrorCode::invalid_argument, "cannot borrow ", view.size, " ", name_of(view.dtype), " elements",
         view.data == nullptr ? " at null" : "");
  }
  return {std::move(owner), view};
}

Buffer Buffer::zeros(Device device, DType dtype, std::int64_t size) {
  Buffer buffer(device, dtype, size);
  const OwnedStream stream(device);
  zero(buffer.view(), stream.get());
  synchronize(device, stream.get());
  return buffer;
}

Buffer Buffer::copy_of(ConstView source, Device device) {
  Buffer buffer(device, source.dtype, source.size);
  const Device copier = device.is_cuda() ? device : source.device;
  const OwnedStream stream(copier);
  copy(source, buffer.view(), stream.get());
  synchronize(copier, stream.get());
  return buffer;
}

Buffer Buffer::slice(std::int64_t offset, std::int64_t count) const {
  return {owner_, view_.slice(offset, count)};
}

std::int64_t buffer_allocations() { return allocations; }

}  // namespace gradwire
