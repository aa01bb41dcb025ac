#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <iostream>

#include "comm/failure/job.hpp"
#include "gradwire/nccl.hpp"
#include "support/temporary_folder.hpp"

// The build defines MPIRUN, which is empty without MPI.
namespace gradwire::test {
namespace {

using testing::AnyOf;
using testing::MatchesRegex;
using testing::StartsWith;

std::string program(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

class MpiJob : public testing::Test {
 protected:
  void SetUp() override {
    if (std::string_view(MPIRUN).empty()) GTEST_SKIP() << "this build has no MPI";
  }

  [[nodiscard]] std::optional<int> run(const char* fate, const char* timeout) const {
    return Process({MPIRUN, "-n", concat(job_ranks), program("mpi_rank_test"), folder_.path(), fate, timeout},
                   SIGTERM)
        .exit_status();
  }

  [[nodiscard]] std::string posted(const char* stage, int rank) const {
    return folder_.read(concat(stage, '.', rank));
  }

  void expect_no_rank_left() const {
    for (int rank = 0; rank < job_ranks; ++rank) {
      // Where nothing reaps orphans, a dead rank stays as a zombie, which has no command line.
      const Folder process("/proc/" + posted("pid", rank));
      EXPECT_TRUE(poll_until(job_patience, [&] { return process.read("cmdline").empty(); })) << rank;
    }
  }

 private:
  TemporaryFolder temporary_;
  Folder folder_{temporary_.path};
};

TEST_F(MpiJob, AStoppedRankIsNamedInEveryCollectiveAndTheJobEnds) {
  EXPECT_EQ(run("stopped", "1"), survivor_status);
  for (int rank = 0; rank < victim; ++rank) {
    for (const char* call : collectives) {
      // The other survivor is silent too while it waits for the victim in an earlier call.
      EXPECT_THAT(posted(call, rank), MatchesRegex(concat("timeout: rank ", rank, " of 3 waited 1 s for ",
                                                          "(rank|ranks . and) 2 in ", call)));
    }
    EXPECT_THAT(posted("start", rank), MatchesRegex("timeout: .* for its peers in MPI_Comm_idup"));
  }
  expect_no_rank_left();
}

TEST_F(MpiJob, AKilledRankMakesMpirunEndTheOthersBeforeTheyNotice) {
  EXPECT_EQ(run("killed", "600"), 128 + SIGKILL);
  EXPECT_EQ(posted("started", victim), "yes");
  for (int rank = 0; rank < victim; ++rank) EXPECT_EQ(posted(collectives.front(), rank), "");
  expect_no_rank_left();
}

struct Scene {
  const char* fate;
  const char* call;
  std::array<const char*, victim> habits;
};

std::ostream& operator<<(std::ostream& out, const Scene& scene) {
  return out << scene.fate << '_' << scene.call;
}

using NcclJob = testing::TestWithParam<Scene>;

TEST_P(NcclJob, EverySurvivorGetsAnErrorAndExits) {
  if (const std::string why = nccl_info().why_unavailable; !why.empty()) GTEST_SKIP() << why;
  const Scene scene = GetParam();
  // A start that is to succeed has to fit into the timeout too.
  const char* const timeout = std::string_view(scene.call) == "start" ? "1" : "6";
  const TemporaryFolder temporary;
  const Folder folder(temporary.path);
  std::array<std::optional<Process>, job_ranks> ranks;
  for (int rank = 0; rank < job_ranks; ++rank) {
    ranks[rank].emplace(
        std::vector<std::string>{program("nccl_rank_test"), folder.path(), scene.fate, timeout, concat(rank),
                                 scene.call, rank == victim ? "none" : scene.habits[rank]},
        SIGKILL);
  }
  for (int rank = 0; rank < victim; ++rank) {
    ASSERT_EQ(ranks[rank]->exit_status(), survivor_status) << scene.habits[rank];
    const std::string outcome = folder.read(concat(scene.call, '.', rank));
    std::cout << scene.habits[rank] << ": " << outcome << '\n';
    if (std::string_view(scene.habits[rank]) == "destroy") {
      // There is no later call to throw, unless the collective already did.
      EXPECT_THAT(outcome, AnyOf("no error", StartsWith("transport: ")));
    } else {
      // NCCL may see a connection break before the deadline, also when the other survivor gives up.
      EXPECT_THAT(outcome,
                  AnyOf(StartsWith(concat("timeout: rank ", rank, " of 3")), StartsWith("transport: ")));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(cuda, NcclJob,
                         testing::Values(Scene{"stopped", "start", {"none", "none"}},
                                         Scene{"killed", "start", {"none", "none"}},
                                         Scene{"stopped", "all_to_all", {"stream", "queue"}},
                                         Scene{"stopped", "all_gather", {"graph", "free"}},
                                         Scene{"stopped", "average", {"stream", "stream"}},
                                         Scene{"killed", "all_reduce", {"synchronize", "destroy"}},
                                         Scene{"killed", "all_gather_host", {"none", "none"}}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace gradwire::test
