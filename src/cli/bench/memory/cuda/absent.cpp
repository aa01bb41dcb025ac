#include "cli/bench/memory/measures.hpp"
#include "core/fail.hpp"

namespace gradwire::cli::bench {

void keep_driver_pool(Device /*gpu*/) { fail(ErrorCode::unavailable, built_without_cuda); }

void driver_pool_round(std::span<const std::int64_t> /*sizes*/, std::span<void*> /*places*/,
                       Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

}  // namespace gradwire::cli::bench
