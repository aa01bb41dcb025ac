#pragma once

#include <cstdint>

namespace gradwire::test {

/// How many times the calling thread has used operator new.
std::int64_t heap_allocations();

/// The same for all threads together.
std::int64_t heap_allocations_in_process();

}  // namespace gradwire::test
