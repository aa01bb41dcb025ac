#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "gradwire/buffer.hpp"

// Files as host memory. Writes reach the file, and every other mapping of it.
namespace gradwire {

/// The first `bytes` of an open file. The descriptor may be closed afterwards.
[[nodiscard]] Buffer map_descriptor(int descriptor, std::size_t bytes, const std::string& name);

/// The first `bytes` of a file, which is made or lengthened as needed. With 0, all of an existing file.
[[nodiscard]] Buffer map_file(const std::filesystem::path& path, std::size_t bytes);

}  // namespace gradwire
