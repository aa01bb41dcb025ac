// Stands in for CUDA, so that a machine without a GPU can test stream order. Memory is the host's, and a
// stream runs its work as late as CUDA's rules allow: only when something waits for it.

#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "core/fail.hpp"
#include "core/streams.hpp"
#include "memory/gpu_memory.hpp"
#include "support/stall.hpp"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
struct CUstream_st {
  std::deque<std::function<void()>> waiting;
  std::size_t done = 0;

  [[nodiscard]] std::size_t queued() const { return done + waiting.size(); }
  void run_until(std::size_t count) {
    while (done < count) {
      const std::function<void()> work = waiting.front();
      work();
      waiting.pop_front();
      ++done;
    }
  }
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  std::size_t position = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace gradwire {
namespace {

std::recursive_mutex mutex;
std::deque<CUstream_st> streams(1);

CUstream_st& resolve(Stream stream) { return stream == nullptr ? streams.front() : *stream; }

void queue(Stream stream, std::function<void()> work) {
  const std::scoped_lock lock(mutex);
  resolve(stream).waiting.push_back(std::move(work));
}

void reach(CUevent_st event) {
  const std::scoped_lock lock(mutex);
  if (event.stream != nullptr) event.stream->run_until(event.position);
}

[[noreturn]] void refuse() { fail(ErrorCode::unavailable, "the stand-in GPU only copies and zeroes"); }

}  // namespace

CudaInfo cuda_info() { return {.gpus = {{.name = "stand-in"}}}; }

int gpu::device_count() { return 1; }

Stream gpu::create_stream(Device /*device*/, bool /*urgent*/) {
  const std::scoped_lock lock(mutex);
  return &streams.emplace_back();
}

void gpu::destroy_stream(Stream /*stream*/) noexcept {}

bool gpu::is_idle(Device /*device*/, Stream stream) {
  const std::scoped_lock lock(mutex);
  resolve(stream).run_until(resolve(stream).queued());
  return true;
}

Event::Event(Device device) : device_(device), event_(device.is_cuda() ? new CUevent_st : nullptr) {}

Event::~Event() { delete event_; }

void Event::record(Stream stream) {
  const std::scoped_lock lock(mutex);
  if (event_ != nullptr) *event_ = {&resolve(stream), resolve(stream).queued()};
}

void Event::hold(Stream stream) const {
  if (event_ != nullptr) queue(stream, [recorded = *event_] { reach(recorded); });
}

/// Each query lets the stream take one step, so that polling ends.
bool Event::is_done() const {
  const std::scoped_lock lock(mutex);
  if (event_ == nullptr || event_->stream == nullptr || event_->stream->done >= event_->position) return true;
  event_->stream->run_until(event_->stream->done + 1);
  return false;
}

std::shared_ptr<void> gpu::allocate(Device /*device*/, std::size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, Buffer::alignment, bytes) != 0) fail(ErrorCode::out_of_memory, bytes, " bytes");
  return {std::memset(data, 0xFF, bytes), [](void* owned) {
            const std::scoped_lock lock(mutex);
            for (CUstream_st& stream : streams) stream.run_until(stream.queued());
            std::free(owned);
          }};
}

std::shared_ptr<void> gpu::allocate_pinned(Device device, std::size_t bytes) {
  return allocate(device, bytes);
}

void gpu::copy(Device /*device*/, const void* from, void* to, std::size_t bytes, Stream stream) {
  queue(stream, [=] { std::memmove(to, from, bytes); });
}

void gpu::zero(Device /*device*/, void* data, std::size_t bytes, Stream stream) {
  queue(stream, [=] { std::memset(data, 0, bytes); });
}

gpu::IpcHandle gpu::export_memory(Device /*device*/, void* /*data*/) { refuse(); }

std::shared_ptr<void> gpu::import_memory(Device /*device*/, const IpcHandle& /*handle*/) { refuse(); }

void test::Stall::launch(Device /*gpu*/, Seconds /*longest*/, Stream /*stream*/) {}

}  // namespace gradwire
