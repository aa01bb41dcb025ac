// Saves that are cut short: by a kill, a lost peer, or a disk that takes no more.

#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <random>

#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "share/checkpoint/folder.hpp"
#include "share/checkpoint/rig.hpp"
#include "support/exit_status.hpp"
#include "support/forwarding_transport.hpp"

namespace gradwire::test {
namespace {

constexpr int ranks = 3;

/// The child exits with 1 if an expectation fails in it.
pid_t start_child(const std::function<void()>& work) {
  static_cast<void>(std::fflush(nullptr));
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  EXPECT_NO_THROW(work());
  static_cast<void>(std::fflush(nullptr));
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

/// As a shell would give it.
int status_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void save_version(const fs::path& folder, int version) {
  on_threads(ranks,
             [&](Peer transport, Stream) { KnownState(*transport, version).save(*transport, folder); });
}

int load_version(const fs::path& folder, int newest) {
  std::atomic<int> version = -1;
  on_threads(ranks, [&](Peer transport, Stream) { version = version_in(*transport, folder, newest); });
  return version;
}

/// Saves `version` with a large attachment on the last rank, which must fail on all with `text`.
void expect_failed_save(const fs::path& folder, int version, const std::string& text) {
  const std::set<fs::path> before = files_in(folder);
  on_threads(ranks, [&](Peer transport, Stream) {
    KnownState state(*transport, version);
    if (transport->rank() == ranks - 1) state.attachment.resize(1 << 20);
    EXPECT_THAT([&] { state.save(*transport, folder); }, fails_with(ErrorCode::io, text));
  });
  EXPECT_EQ(files_in(folder), before);
  EXPECT_EQ(load_version(folder, version), version - 1);
}

/// Fails in its collective number `last`, which the peers see succeed if `after` is set.
class FailingTransport final : public ForwardingTransport {
 public:
  FailingTransport(Peer inner, int last, bool after)
      : ForwardingTransport(inner), left_(last), after_(after) {}

  void all_gather_host(View data) override {
    if (--left_ > 0 || after_) ForwardingTransport::all_gather_host(data);
    if (left_ <= 0) fail(ErrorCode::transport, "cut off");
  }

 private:
  int left_;
  bool after_;
};

TEST(CheckpointFaults, ARankLostAtAnyCollectiveLeavesTheOldOrTheNew) {
  for (const int old : {0, 1}) {
    std::set<int> found;
    std::atomic<bool> saved = false;
    for (int moment = 2; !saved; ++moment) {
      ASSERT_LT(moment, 40);
      const TemporaryFolder folder;
      if (old > 0) save_version(folder.path, old);
      on_threads(ranks, [&](Peer transport, Stream) {
        FailingTransport failing(transport, moment / 2, moment % 2 == 1);
        const bool is_victim = transport->rank() == 1;
        try {
          KnownState(*transport, 2).save(is_victim ? failing : *transport, folder.path);
          if (is_victim) saved = true;
        } catch (const Error& error) {
          EXPECT_EQ(error.code(), ErrorCode::transport);
        }
      });
      found.insert(load_version(folder.path, 2));
    }
    EXPECT_THAT(found, testing::ElementsAre(old, 2));
  }
}

TEST(CheckpointFaults, AKillAtARandomMomentLosesNoFinishedSave) {
  const char* wanted = std::getenv("GRADWIRE_CHECKPOINT_KILLS");
  const int kills = wanted != nullptr ? std::stoi(wanted) : 40;
  void* page =
      mmap(nullptr, sizeof(std::atomic<int>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(page, MAP_FAILED);
  std::atomic<int>& finished = *new (page) std::atomic<int>(0);
  const TemporaryFolder folder;
  std::mt19937 random(1);
  int version = 0;
  for (int round = 0; round < kills && !HasFailure(); ++round) {
    finished = version;
    const auto start = std::chrono::steady_clock::now();
    const pid_t child = start_child([&] {
      on_threads(ranks, [&](Peer transport, Stream) {
        for (int next = version + 1;; ++next) {
          KnownState(*transport, next).save(*transport, folder.path);
          if (transport->rank() == 0) finished = next;
        }
      });
    });
    // The first save tells how long one takes here. The kill falls somewhere in the next.
    EXPECT_TRUE(poll_until(test_timeout, [&] { return finished > version; }));
    std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * (random() % 100) / 100);
    kill(child, SIGKILL);
    EXPECT_EQ(status_of(child), 128 + SIGKILL);
    version = load_version(folder.path, finished + 1);
    EXPECT_GE(version, finished);
  }
  save_version(folder.path, version + 1);
  EXPECT_EQ(files_in(folder.path).size(), ranks);
  munmap(page, sizeof finished);
}

TEST(CheckpointFaults, AFileSizeLimitOnOneRankFailsAllAndKeepsTheOld) {
  const TemporaryFolder folder;
  const pid_t child = start_child([&] {
    constexpr rlimit limit{1 << 19, 1 << 19};
    ASSERT_NE(std::signal(SIGXFSZ, SIG_IGN), SIG_ERR);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    expect_failed_save(folder.path, 1, "rank 2: cannot write");
    save_version(folder.path, 1);
    expect_failed_save(folder.path, 2, "File too large");
  });
  EXPECT_EQ(status_of(child), 0);
}

TEST(CheckpointFaults, AFullOrReadOnlyDiskKeepsTheOld) {
  const TemporaryFolder folder;
  const int status = status_of(start_child([&] {
    if (unshare(CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        mount("tmpfs", folder.path.c_str(), "tmpfs", 0, "size=256k") != 0) {
      _exit(skipped_status);
    }
    save_version(folder.path, 1);
    expect_failed_save(folder.path, 2, "No space left on device");
    // What a killed save has left fills the disk.
    const std::string leftover =
        checkpoint::file_name({.generation = 9, .ranks = 1}, 0, checkpoint::Stage::pending);
    std::ofstream(folder.path / leftover) << std::string(256 << 10, 'x');
    save_version(folder.path, 2);
    ASSERT_EQ(mount(nullptr, folder.path.c_str(), nullptr, MS_REMOUNT | MS_RDONLY, nullptr), 0);
    expect_failed_save(folder.path, 3, "Read-only file system");
  }));
  if (status == skipped_status) GTEST_SKIP() << "this user may not mount a file system";
  EXPECT_EQ(status, 0);
}

TEST(CheckpointFaults, AFolderThatTheUserMayNotWriteKeepsTheOld) {
  const TemporaryFolder folder;
  save_version(folder.path, 1);
  for (const fs::path& file : files_in(folder.path)) fs::permissions(file, fs::perms{0444});
  fs::permissions(folder.path, fs::perms{0555});
  const int status = status_of(start_child([&] {
    constexpr uid_t nobody = 65534;
    if ((geteuid() == 0 && setuid(nobody) != 0) || access(folder.path.c_str(), R_OK) != 0)
      _exit(skipped_status);
    expect_failed_save(folder.path, 2, "Permission denied");
  }));
  fs::permissions(folder.path, fs::perms::owner_all);
  if (status == skipped_status) GTEST_SKIP() << "root cannot become another user who sees the folder";
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace gradwire::test
