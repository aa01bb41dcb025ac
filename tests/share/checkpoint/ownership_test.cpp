// Whose folder it is: checkpoints of other tensors, other live jobs, and names that are no folder.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/deadline.hpp"
#include "share/checkpoint/rig.hpp"

namespace gradwire::test {
namespace {

const std::vector<TensorSpec> generator{{"generator", 5000}};

class FolderOwnership : public FolderTest {};
GRADWIRE_ON_ALL_TRANSPORTS(FolderOwnership);

TEST_P(FolderOwnership, ASaveKeepsACheckpointThatItCouldNotResume) {
  in_folder([](Peer transport, Stream stream, const fs::path& folder) {
    Sharer first(transport, generator);
    first.save(folder, bytes_of("weights"), stream);
    const auto expect_refusal = [&](Sharer other) {
      EXPECT_THAT([&] { other.save(folder, {}, stream); }, fails_with(ErrorCode::mismatch, "would remove"));
    };
    expect_refusal(Sharer(transport, {{"critic", 5000}}));
    expect_refusal(Sharer(transport, {{"generator", 5001}}));
    expect_refusal(Sharer(transport, generator, {.nd4j = Nd4jOptions{}}));
    const std::optional<Resumed> resumed = first.load(folder, stream);
    EXPECT_TRUE(resumed && resumed->attachment == bytes_of("weights"));
  });
}

TEST_P(FolderOwnership, ASaveKeepsALaterVersionButReplacesWhatIsDamaged) {
  in_folder([](Peer transport, Stream stream, const fs::path& folder) {
    Sharer sharer(transport, generator);
    sharer.save(folder, {}, stream);
    const auto alter = [&](std::size_t offset) {
      on_first_rank(*transport, [&] {
        for (int rank = 0; rank < ranks(); ++rank) {
          Bytes contents = contents_of(file_of(folder, rank));
          contents[offset] ^= std::byte{0x40};
          overwrite(file_of(folder, rank), contents);
        }
      });
    };
    constexpr std::size_t version_at = 8;
    alter(version_at);
    EXPECT_THAT([&] { sharer.save(folder, {}, stream); },
                fails_with(ErrorCode::bad_message, sharer.route().shaped ? "version 66" : "version 65"));
    alter(0);
    sharer.save(folder, {}, stream);
    EXPECT_TRUE(sharer.load(folder, stream));
  });
}

TEST_P(FolderOwnership, AUrlIsNotMadeAsAFolder) {
  on_ranks([](Peer transport, Stream stream) {
    Sharer sharer(transport, generator);
    for (const char* url : {"s3://bucket/run", "gs:/bucket/run", "hdfs://name:8020/run"}) {
      const auto refused = fails_with(ErrorCode::invalid_argument, "is a URL");
      EXPECT_THAT([&] { sharer.save(url, {}, stream); }, refused);
      EXPECT_THAT([&] { static_cast<void>(sharer.load(url, stream)); }, refused);
      EXPECT_FALSE(fs::exists(*fs::path(url).begin()));
    }
  });
}

/// It takes ranks that are processes to tell one job from another.
TEST_P(FolderOwnership, AJobThatRegroupsIsNotRefusedByItsOwnLocks) {
  if (ranks() < 3) return;
  in_folder([](Peer world, Stream stream, const fs::path& folder) {
    const int rank = world->rank();
    const auto group_of = [&](bool is_member) { return launcher().split(*world, is_member, test_timeout); };
    const std::shared_ptr<Transport> founders = group_of(rank < 2);
    Sharer sharer(founders ? founders : in_process_transports(1, {world->device()}).front(), generator);
    if (rank < 2) sharer.save(folder, {}, stream);

    // Rank 0 is left out with its lock, and newcomers join rank 1.
    if (const std::shared_ptr<Transport> group = group_of(rank >= 1)) {
      sharer.regroup(group, {}, stream);
      EXPECT_TRUE(Sharer(group, generator).load(folder, stream));
    }
    // Only newcomers remain, and they have never held the folder.
    if (const std::shared_ptr<Transport> group = group_of(rank >= 2)) {
      sharer.regroup(group, {}, stream);
      sharer.save(folder, {}, stream);
    }
    sharer.regroup(world, {}, stream);
    EXPECT_TRUE(sharer.load(folder, stream));
  });
}

/// A job of three ranks in another process, which does `start` and then lives until it is killed.
class OtherJob {
 public:
  explicit OtherJob(const std::function<void(Sharer&)>& start) {
    std::array<int, 2> ready{};
    if (pipe(ready.data()) != 0) throw std::runtime_error("cannot make a pipe");
    child_ = fork();
    if (child_ < 0) throw std::runtime_error("cannot fork");
    if (child_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      on_threads(3, [&](Peer transport, Stream) {
        Sharer sharer(transport, generator, {.threads = 1});
        start(sharer);
        if (transport->rank() == 0 && write(ready[1], "r", 1) != 1) _exit(1);
        sleep(static_cast<unsigned>(test_timeout.count()));
      });
      _exit(1);
    }
    close(ready[1]);
    char sign = 0;
    EXPECT_EQ(read(ready[0], &sign, 1), 1);
    close(ready[0]);
  }
  OtherJob(const OtherJob&) = delete;
  OtherJob& operator=(const OtherJob&) = delete;
  ~OtherJob() {
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }

 private:
  pid_t child_;
};

void on_job(const std::function<void(Sharer&)>& body) {
  on_threads(2, [&](Peer transport, Stream) {
    Sharer sharer(transport, generator, {.threads = 1});
    body(sharer);
  });
}

TEST(FolderLock, RefusesASecondJobUntilTheFirstIsKilled) {
  for (const bool has_saved : {false, true}) {
    const TemporaryFolder root;
    const fs::path folder = root.path / "run 12:30";
    {
      const OtherJob first(
          [&](Sharer& sharer) { has_saved ? sharer.save(folder) : static_cast<void>(sharer.load(folder)); });
      const std::set<fs::path> before = files_in(folder);
      on_job([&](Sharer& second) {
        EXPECT_THAT([&] { static_cast<void>(second.load(folder)); },
                    fails_with(ErrorCode::io, "another job"));
        EXPECT_THAT([&] { second.save(folder); }, fails_with(ErrorCode::io, "another job"));
      });
      EXPECT_EQ(files_in(folder), before);
    }
    on_job([&](Sharer& next) { EXPECT_EQ(next.load(folder).has_value(), has_saved); });
    EXPECT_EQ(files_in(folder).size(), has_saved ? 3 : 0);
  }
}

TEST(FolderLock, MovesOnWithTheSavesButKeepsAFolderThatIsUsedTwice) {
  const TemporaryFolder root;
  const OtherJob first([&](Sharer& sharer) {
    for (const char* name : {"latest", "step-1", "latest/", "step-2", "step-3"})
      sharer.save(root.path / name);
  });
  on_job([&](Sharer& second) {
    EXPECT_TRUE(second.load(root.path / "step-1"));
    EXPECT_THAT([&] { second.save(root.path / "latest"); }, fails_with(ErrorCode::io, "another job"));
  });
}

TEST(FolderLock, OutlastsARegroup) {
  const TemporaryFolder root;
  const OtherJob first([&](Sharer& sharer) {
    for (const char* name : {"latest", "latest", "step-1"}) sharer.save(root.path / name);
    sharer.regroup(in_process_transports(1).front());
  });
  on_job([&](Sharer& second) {
    for (const char* name : {"latest", "step-1"})
      EXPECT_THAT([&] { second.save(root.path / name); }, fails_with(ErrorCode::io, "another job"));
  });
}

TEST(FolderLock, DoesNotPassToAForkedChild) {
  const TemporaryFolder root;
  std::array<int, 2> alive{};  // The child lives until this process closes the pipe.
  ASSERT_EQ(pipe(alive.data()), 0);
  {
    const OtherJob first([&](Sharer& sharer) {
      sharer.save(root.path);
      if (fork() != 0) return;
      close(alive[1]);
      char nothing = 0;
      _exit(static_cast<int>(read(alive[0], &nothing, 1)));
    });
  }
  // A child that has only just been forked may not have run yet.
  EXPECT_TRUE(poll_until(Seconds(10), [&] {
    try {
      return Sharer(in_process_transports(1).front(), generator).load(root.path).has_value();
    } catch (const Error&) {
      return false;
    }
  }));
  for (const int end : alive) close(end);
}

TEST(FolderLock, LeavesNothingOfALoadThatFoundNothing) {
  const TemporaryFolder root;
  on_job([&](Sharer& sharer) { EXPECT_FALSE(sharer.load(root.path / "run")); });
  EXPECT_TRUE(fs::is_empty(root.path));
}

}  // namespace
}  // namespace gradwire::test
