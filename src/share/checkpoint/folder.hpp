#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "share/checkpoint/format.hpp"

// A checkpoint folder as one rank sees it. Nothing here is collective.
namespace gradwire::checkpoint {

inline constexpr int max_ranks = 1 << 20;
inline constexpr std::uint64_t max_generation = 999'999'999'999;

/// A file's name says how far its save has come.
enum class Stage : std::uint8_t {
  partial,    ///< StagedFile's hidden name for a pending file.
  pending,    ///< Whole and on disk, but another rank's may not be.
  committed,  ///< Every rank's file was whole and on disk, though some may still be named pending.
};

struct Entry {
  SaveId save;
  int rank = 0;
  Stage stage = Stage::pending;
  std::filesystem::path path;
};

/// The name of a pending or a committed file.
[[nodiscard]] std::string file_name(const SaveId& save, int rank, Stage stage);

/// Lists the files whose names are a checkpoint's. A folder that does not exist has none.
[[nodiscard]] std::vector<Entry> list_folder(const std::filesystem::path& folder);

// The next two have reached the disk when they return.
void make_folder(const std::filesystem::path& folder);
void rename_file(const std::filesystem::path& from, const std::filesystem::path& to);

/// Returns why the file is still there, if it is. Another rank may be removing it too.
[[nodiscard]] std::error_code remove_file(const std::filesystem::path& path);

}  // namespace gradwire::checkpoint
