#include "arrays/workspace/sizing.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace gradwire::sizing {
namespace {

using Options = WorkspaceOptions;
using detail::Arena;

constexpr auto invalid = ErrorCode::invalid_argument;
/// Beyond any memory, and still exact in a double.
constexpr std::size_t most_bytes = std::size_t{1} << 52;
constexpr double most_overallocation = 1023;

bool is_cyclic(const Options& options) { return options.reset == Options::Reset::cyclic; }

std::size_t overallocated(const Options& options, std::size_t bytes) {
  return bytes + static_cast<std::size_t>(static_cast<double>(bytes) * options.overallocation);
}

std::size_t within_limits(const Options& options, std::size_t block) {
  const std::size_t smallest = (options.min_bytes + blocks(options) - 1) / blocks(options);
  return std::min(Arena::padded(std::max(block, smallest)), largest_block(options));
}

void require(bool holds, const char* rule) {
  if (!holds) fail(invalid, "a workspace's ", rule);
}

}  // namespace

void check(const Options& options, Device device) {
  require(options.spill <= Options::Spill::fail && options.learning <= Options::Learning::never &&
              options.reset <= Options::Reset::cyclic && options.location <= Options::Location::mirrored,
          "spill, learning, reset or location is unknown");
  if (const std::size_t bytes = std::max(options.initial_bytes, options.min_bytes); bytes > most_bytes) {
    fail(invalid, "a workspace cannot hold ", bytes, " bytes");
  }
  require(options.overallocation >= 0 && options.overallocation <= most_overallocation,
          "overallocation must be from 0 to 1023");
  require(!is_cyclic(options) || options.overallocation == 0 || options.overallocation >= 1,
          "overallocation counts spare blocks when it is cyclic, and must then be 0 or at least 1");
  require(largest_block(options) > 0, "max_bytes must leave 256 bytes for each block");
  require(largest_block(options) >= options.initial_bytes &&
              largest_block(options) * blocks(options) >= options.min_bytes,
          "max_bytes, rounded down to 256, must hold its min_bytes, and its initial_bytes in each block");
  require(options.learning_cycles >= 0, "learning_cycles must not be negative");
  require(options.learning_cycles == 0 || options.learning == Options::Learning::over_time,
          "learning_cycles needs learning over time");
  const bool grows = options.spill == Options::Spill::reallocate;
  require(!grows || options.learning != Options::Learning::never, "reallocation needs learning");
  if (options.file.empty()) return;
  require(!device.is_cuda(), "file needs the CPU as its device");
  require(options.location != Options::Location::mirrored, "file cannot be mirrored");
  require(!grows, "file cannot be reallocated");
  require(options.min_bytes == 0 && options.max_bytes == 0, "file takes no min_bytes or max_bytes");
}

std::size_t request_bytes(ScratchSpec spec) {
  const std::size_t element = size_of(spec.dtype);
  if (static_cast<std::size_t>(spec.size) > most_bytes / element) {
    fail(invalid, "a workspace cannot hold ", spec.size, " ", name_of(spec.dtype), " elements");
  }
  return Arena::padded(static_cast<std::size_t>(spec.size) * element);
}

std::size_t blocks(const Options& options) {
  return is_cyclic(options) ? 1 + static_cast<std::size_t>(options.overallocation) : 1;
}

std::size_t largest_block(const Options& options) {
  const std::size_t capacity = options.max_bytes == 0 ? most_bytes : std::min(options.max_bytes, most_bytes);
  return capacity / blocks(options) / Buffer::alignment * Buffer::alignment;
}

std::size_t initial_block(const Options& options) {
  const std::size_t bytes = options.initial_bytes;
  const bool learns = options.spill != Options::Spill::fail && options.learning != Options::Learning::never;
  if (bytes == 0 && learns) return 0;
  const bool as_given = is_cyclic(options) || !options.file.empty();
  return within_limits(options, as_given ? bytes : overallocated(options, bytes));
}

std::size_t learned_block(const Options& options, std::size_t block, std::size_t peak) {
  if (peak <= block) return block;
  if (is_cyclic(options)) return within_limits(options, peak + (peak * 3 / 10));
  return within_limits(options, block == 0 ? overallocated(options, peak) : peak);
}

}  // namespace gradwire::sizing
