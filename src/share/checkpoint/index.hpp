#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "share/checkpoint/snapshot.hpp"

// The part of a file that holds all of a Snapshot but its views and stripes. `source` names the file in
// errors.
namespace gradwire::checkpoint {

/// The oldest version that can hold the snapshot, which is the one that is written.
[[nodiscard]] std::uint32_t version_for(const Snapshot& snapshot);

[[nodiscard]] std::vector<std::byte> index_of(const Snapshot& snapshot);

/// The tensors come in the order of their names. Throws ErrorCode::bad_message.
[[nodiscard]] Snapshot parse_index(std::span<const std::byte> index, std::uint32_t version,
                                   std::string_view source);

[[nodiscard]] std::int64_t total_elements(const Snapshot& snapshot);

/// Throws ErrorCode::mismatch unless both have the same codec, tensor names and lengths.
void require_resumable(const Snapshot& saved, const Snapshot& now, std::string_view source);

/// Whether the histories of `saved` are valid for `now`. The guard makes no difference to that.
[[nodiscard]] bool same_arrangement(const Snapshot& saved, const Snapshot& now);

/// Gives `now` the budgets of `saved`, which must be resumable.
void take_budgets(const Snapshot& saved, Snapshot& now);

/// Gives `now` the histories and usual factors of `saved`, which must be resumable.
void take_histories(const Snapshot& saved, Snapshot& now);

}  // namespace gradwire::checkpoint
