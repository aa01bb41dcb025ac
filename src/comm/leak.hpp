#pragma once

#include <memory>

#include "gradwire/buffer.hpp"

namespace gradwire::comm {

/// Never frees `memory`. After a failure, work that cannot be cancelled may still use it, and freeing GPU or
/// pinned memory would wait for that work without a deadline.
void keep_until_exit(std::shared_ptr<void> memory);
void keep_until_exit(Buffer memory);

}  // namespace gradwire::comm
