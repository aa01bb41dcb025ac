#pragma once

#include <span>

#include "share/checkpoint/saved_files.hpp"

namespace gradwire::checkpoint {

/// The file that a rank inherits: that of its own number, or rank 0's if the number of ranks has changed.
[[nodiscard]] int inherited_file(const Transport& transport, std::span<const SavedFile> files, int rank);

/// Collective. Gives `sink` a section of the file that this rank inherits. Where another rank is its reader,
/// the bytes come over the transport.
void fetch(Transport& transport, std::span<const SavedFile> files, Section Outline::* section,
           const Sink& sink);

}  // namespace gradwire::checkpoint
