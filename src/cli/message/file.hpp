#pragma once

// Message files, as docs/formats.md defines them.

#include <filesystem>

#include "cli/message/message.hpp"
#include "memory/file.hpp"

namespace gradwire::cli {

/// Recognises the format and checks the whole file, with memory in proportion to its length. Errors name the
/// file: ErrorCode::io if it cannot be read, else ErrorCode::bad_message.
[[nodiscard]] Message read_message(const std::filesystem::path& path);

[[nodiscard]] std::int64_t file_bytes(const Message& message);

/// Fills a file of file_bytes(message). The caller commits it.
void write_message(const Message& message, StagedFile& file);

}  // namespace gradwire::cli
