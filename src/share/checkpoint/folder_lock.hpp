#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "gradwire/transport.hpp"

namespace gradwire::checkpoint {

/// Keeps other live jobs out of a checkpoint folder. A job is known by the process of its rank 0, so its
/// Sharers do not refuse each other. The system drops the lock when a process ends, however that happens.
class FolderLock {
 public:
  FolderLock();
  /// Collective. Makes the folder if need be. All ranks throw if another job holds it, or if its name is a
  /// URL. A folder that cannot be written, or whose file system has no locks, is left unlocked.
  FolderLock(Transport& transport, const std::filesystem::path& folder);
  FolderLock(FolderLock&&) noexcept;
  FolderLock& operator=(FolderLock&&) noexcept;
  /// The last holder removes the lock's file, and whoever made the folder removes it if it is empty.
  ~FolderLock();

 private:
  class File;
  std::unique_ptr<File> file_;
};

/// The locks of one Sharer. A job that makes a folder for each checkpoint holds only the last, so that others
/// may read the earlier ones. A folder that it comes back to stays locked.
class HeldFolders {
 public:
  void keep(const std::filesystem::path& folder, FolderLock lock);

 private:
  std::map<std::filesystem::path, FolderLock> used_;
  FolderLock last_;
};

}  // namespace gradwire::checkpoint
