#include "share/checkpoint/folder_lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "memory/file.hpp"
#include "share/checkpoint/folder.hpp"

// Each rank holds a shared lock on one byte of the file ".lock", and the byte's place names the job. So ranks
// need not know which of them see the same folder, and a lock on any other byte is another job's.
namespace gradwire::checkpoint {
namespace {

namespace fs = std::filesystem;

/// A number from 1 to 2^62 for this process. A forked child gets another.
off_t process_number() {
  static const std::uint64_t drawn = [] {
    std::random_device random;
    return std::uniform_int_distribution<std::uint64_t>()(random);
  }();
  return static_cast<off_t>(((drawn + getpid()) % (std::uint64_t{1} << 62)) + 1);
}

/// Collective. The numbers of all ranks.
JobNumbers gather_numbers(Transport& transport, const JobNumbers& mine) {
  const std::size_t most = std::ranges::max(comm::gather_records(transport, mine.size()));
  if (most == 0) return {};
  std::vector<std::int64_t> padded(mine.begin(), mine.end());
  padded.resize(most);
  const std::vector<std::int64_t> gathered = comm::gather_records(transport, padded);
  JobNumbers all(gathered.begin(), gathered.end());
  all.erase(0);
  return all;
}

/// All locks of this process. A forked child closes their descriptors at once, or it would keep a folder
/// locked after this process has been killed.
struct OpenLocks {
  struct Lock {
    fs::path file;
    off_t job = 0;
  };

  static OpenLocks& all() {
    static auto* const locks = [] {
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                     [] {
                       for (const auto& entry : all().by_descriptor) close(std::exchange(*entry.first, -1));
                       all().by_descriptor.clear();
                       all().mutex.unlock();
                     });
      return new OpenLocks;
    }();
    return *locks;
  }

  std::mutex mutex;
  std::map<int*, Lock> by_descriptor;
};

/// Adds the numbers under which this process holds `folder`.
void add_holders(const fs::path& folder, JobNumbers& job) {
  std::unique_lock guard(OpenLocks::all().mutex);
  const auto locks = OpenLocks::all().by_descriptor;
  guard.unlock();  // A slow file system must not hold up a fork.
  for (const auto& [descriptor, lock] : locks) {
    std::error_code unknown;
    if (fs::equivalent(lock.file, folder / ".lock", unknown)) job.insert(lock.job);
  }
}

}  // namespace

class FolderLock::File {
 public:
  File(const fs::path& folder, off_t job) : path_(fs::absolute(folder) / ".lock"), job_(job) {
    const std::scoped_lock lock(OpenLocks::all().mutex);
    OpenLocks::all().by_descriptor[&descriptor_] = {path_, job};
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  ~File() {
    const std::scoped_lock lock(OpenLocks::all().mutex);
    OpenLocks::all().by_descriptor.erase(&descriptor_);
    if (descriptor_ < 0) return;
    set(F_UNLCK, 0, 0);
    if (set(F_WRLCK, 0, 0) && is_linked()) unlink(path_.c_str());
    set(F_UNLCK, 0, 0);
    if (made_folder_) rmdir(path_.parent_path().c_str());
    close(descriptor_);
  }

  /// Returns false if the folder is held under any number but those in `own`.
  bool take(const JobNumbers& own, bool made_folder) {
    made_folder_ = made_folder;
    // A last holder locks the whole file for a moment, and removes it.
    constexpr int attempts = 500;
    for (int attempt = 0; attempt < attempts; ++attempt) {
      if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
      try {
        make_folder(path_.parent_path());
      } catch (const Error&) {  // A save says why it cannot write there, and a load need not.
        return true;
      }
      descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
      if (descriptor_ < 0) return true;
      if (set(F_RDLCK, job_, 1)) {
        if (is_linked()) return !is_held_outside(own);
      } else if (errno != EAGAIN && errno != EACCES) {
        unlink(path_.c_str());
        return true;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return false;
  }

 private:
  // A length of 0 reaches to the end.
  static struct flock range(int type, off_t start, off_t length) {
    return {
        .l_type = static_cast<std::int16_t>(type), .l_whence = SEEK_SET, .l_start = start, .l_len = length};
  }

  bool set(int type, off_t start, off_t length) const {  // NOLINT(modernize-use-nodiscard)
    struct flock lock = range(type, start, length);
    return fcntl(descriptor_, F_OFD_SETLK, &lock) == 0;
  }

  [[nodiscard]] bool is_held(off_t start, off_t length) const {
    struct flock lock = range(F_WRLCK, start, length);
    return fcntl(descriptor_, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  }

  [[nodiscard]] bool is_held_outside(const JobNumbers& own) const {
    off_t start = 0;
    for (const off_t number : own) {
      if (start < number && is_held(start, number - start)) return true;
      start = number + 1;
    }
    return is_held(start, 0);
  }

  [[nodiscard]] bool is_linked() const {
    struct stat opened{};
    struct stat named{};
    return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
           opened.st_ino == named.st_ino;
  }

  fs::path path_;
  off_t job_;
  int descriptor_ = -1;
  bool made_folder_ = false;
};

FolderLock::FolderLock() = default;
FolderLock::FolderLock(FolderLock&&) noexcept = default;
FolderLock& FolderLock::operator=(FolderLock&&) noexcept = default;
FolderLock::~FolderLock() = default;

FolderLock::FolderLock(Transport& transport, const fs::path& folder, JobNumbers& job) {
  bool is_new = false;
  comm::succeed_or_fail_together(transport, [&] {
    refuse_url(folder);
    std::error_code unknown;
    is_new = !fs::exists(fs::symlink_status(folder, unknown));
    add_holders(folder, job);
  });
  const off_t leader = comm::gather_records(transport, process_number()).front();
  job = gather_numbers(transport, job);
  if (job.empty()) job.insert(leader);
  JobNumbers own = job;
  own.insert(leader);  // A Sharer that the job has made since a regroup may bear this name.
  comm::succeed_or_fail_together(transport, [&] {
    if (folder.empty()) return;  // The save or the load refuses it.
    file_ = std::make_unique<File>(folder, *job.begin());
    if (file_->take(own, is_new)) return;
    fail(ErrorCode::io, "another job is using the checkpoint folder '", folder.string(),
         "'; end that job, or give this one a folder of its own");
  });
}

void HeldFolders::regroup(Transport& transport) { job_ = gather_numbers(transport, job_); }

void HeldFolders::keep(const fs::path& folder, FolderLock lock) {
  const auto [entry, is_new] = used_.try_emplace((fs::absolute(folder) / "").lexically_normal());
  (is_new ? last_ : entry->second) = std::move(lock);
  if (!is_new) last_ = {};
}

}  // namespace gradwire::checkpoint
