#pragma once

#include <span>

#include "gradwire/sharer.hpp"

namespace gradwire {

/// Collective. Throws the same error on every rank if tensors or settings differ. Its messages have fixed
/// sizes, since unequal sizes would hang a collective before any header was read.
void require_same_setup(Transport& transport, std::span<const TensorSpec> tensors,
                        const SharerOptions& options);

/// Collective. Throws the same error on every rank if the indices of a bucket's tensors differ.
void require_same_bucket(Transport& transport, std::span<const std::size_t> tensors);

/// Collective. Throws the same error on every rank if a budget differs, or the tensors' parts in it.
void require_same_budget(Transport& transport, double bits, std::span<const double> by_tensor);

/// Collective. Each rank's node: the one that it was given, or else a number for its host.
[[nodiscard]] std::vector<int> find_nodes(Transport& transport, std::optional<int> given);

/// The settings that decide what a codec sends, as a text that tells any two apart.
[[nodiscard]] std::string describe_codec(SharerOptions options);

}  // namespace gradwire
