#pragma once

#include <span>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// Collective. Throws the same error on every rank if tensors or settings differ. Its messages have fixed
/// sizes, since unequal sizes would hang a collective before any header was read.
void require_same_setup(Transport& transport, std::span<const TensorSpec> tensors,
                        const SharerOptions& options);

}  // namespace gradwire
