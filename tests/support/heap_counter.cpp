#include "support/heap_counter.hpp"

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
thread_local std::int64_t allocations = 0;
std::atomic<std::int64_t> all_allocations = 0;
}  // namespace

std::int64_t gradwire::test::heap_allocations() { return allocations; }

std::int64_t gradwire::test::heap_allocations_in_process() { return all_allocations; }

std::int64_t gradwire::test::heap_bytes() {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  return 0;
#else
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
#endif
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  // Relaxed, so that it orders no threads, and hides no race from ThreadSanitizer.
  all_allocations.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}

void operator delete(void* data) noexcept { std::free(data); }

void operator delete(void* data, std::size_t /*bytes*/) noexcept { std::free(data); }
