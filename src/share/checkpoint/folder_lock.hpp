#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <set>

#include "gradwire/transport.hpp"

namespace gradwire::checkpoint {

/// The numbers that name a job in its locks. It has several if ranks that had locked apart have joined.
using JobNumbers = std::set<std::int64_t>;

/// Keeps other live jobs out of a checkpoint folder. A job is first named after the process of its rank 0,
/// and takes the name of any lock that one of its processes has on the folder. So its Sharers do not refuse
/// each other. The system drops the lock when a process ends, however that happens.
class FolderLock {
 public:
  FolderLock();
  /// Collective. Makes the folder if need be. All ranks throw if another job holds it, or if its name is a
  /// URL. A folder that cannot be written, or whose file system has no locks, is left unlocked.
  /// `job` has the numbers by which this rank knows its job so far, and gets those that it learns.
  FolderLock(Transport& transport, const std::filesystem::path& folder, JobNumbers& job);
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
  /// Collective. The lock lasts beyond the caller only if it is given to `keep`.
  [[nodiscard]] FolderLock lock(Transport& transport, const std::filesystem::path& folder) {
    return {transport, folder, job_};
  }
  void keep(const std::filesystem::path& folder, FolderLock lock);

  /// Collective. Makes the ranks of `transport` one job. No lock changes, and none that they or their former
  /// peers hold refuses them.
  void regroup(Transport& transport);

 private:
  JobNumbers job_;
  std::map<std::filesystem::path, FolderLock> used_;
  FolderLock last_;
};

}  // namespace gradwire::checkpoint
