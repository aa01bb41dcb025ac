#pragma once

#include <cstdint>

namespace gradwire::test {

/// How many times the calling thread has used operator new.
std::int64_t heap_allocations();

/// The same for all threads together.
std::int64_t heap_allocations_in_process();

/// What malloc has handed out to all threads. It is 0 under a sanitizer, which replaces malloc.
std::int64_t heap_bytes();

}  // namespace gradwire::test
