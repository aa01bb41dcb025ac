#pragma once

#include <optional>
#include <span>

#include "gradwire/error.hpp"
#include "gradwire/sharer.hpp"

namespace gradwire {

/// Collective. Throws the same error on every rank if any had a `failure`, or if tensors or settings differ.
/// Its messages have fixed sizes, since unequal sizes would hang a collective before any header was read.
void handshake(Transport& transport, std::span<const TensorSpec> tensors, const SharerOptions& options,
               const std::optional<Error>& failure);

}  // namespace gradwire
