// How workspaces size themselves, and which is current. The configurations are those of ND4J's tests, with
// its 8-byte rounding replaced by ours.

#include <deque>
#include <thread>

#include "gradwire/workspace.hpp"
#include "support/devices.hpp"
#include "support/heap_counter.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

using Options = WorkspaceOptions;
using Spill = Options::Spill;
using Learning = Options::Learning;
using testing::ElementsAre;
constexpr auto invalid = ErrorCode::invalid_argument;

using Policies = DeviceTest;
using NamedWorkspaces = DeviceTest;

/// The statistics just before the cycle ends.
WorkspaceStats cycle(Workspace& workspace, std::initializer_list<std::int64_t> requests) {
  Workspace::Scope scope(workspace);
  for (const std::int64_t bytes : requests)
    zero(scope.allocate(DType::uint8, bytes).view(), workspace.stream());
  return workspace.stats();
}

const Options time_series{.overallocation = 3, .spill = Spill::reallocate, .reset = Options::Reset::cyclic};

TEST_P(Policies, TheCapacityFollowsTheOptions) {
  struct Case {
    Options options;
    std::array<std::size_t, 4> capacities;  ///< At first, and after cycles of 0, 2560 and 5120 bytes.
  };
  const std::vector<Case> cases{
      {{}, {0, 0, 3328, 3328}},
      {{.overallocation = 0}, {0, 0, 2560, 2560}},
      {{.min_bytes = 4000}, {0, 0, 4096, 4096}},
      {{.min_bytes = 4000, .learning = Learning::never}, {4096, 4096, 4096, 4096}},
      {{.max_bytes = 3000}, {0, 0, 2816, 2816}},
      {{.initial_bytes = 1000}, {1536, 1536, 1536, 1536}},
      {{.initial_bytes = 81920, .overallocation = 0.1, .learning = Learning::never},
       {90112, 90112, 90112, 90112}},
      {{.spill = Spill::reallocate}, {0, 0, 3328, 5120}},
      {{.initial_bytes = 256, .max_bytes = 4096, .spill = Spill::reallocate}, {512, 512, 2560, 4096}},
      {{.learning = Learning::over_time, .learning_cycles = 3}, {0, 0, 0, 6656}},
      {{.learning = Learning::over_time}, {0, 0, 0, 0}},
      {{.learning = Learning::never}, {0, 0, 0, 0}},
      {{.max_bytes = 4096, .overallocation = 1, .reset = Options::Reset::cyclic}, {0, 0, 4096, 4096}},
  };
  for (std::size_t index = 0; index < cases.size(); ++index) {
    Workspace workspace(device(), cases[index].options, stream());
    std::array<std::size_t, 4> capacities{workspace.stats().capacity};
    for (int turn = 0; turn < 3; ++turn) {
      cycle(workspace, {1280 * turn, 1280 * turn});
      capacities[turn + 1] = workspace.stats().capacity;
    }
    EXPECT_EQ(capacities, cases[index].capacities) << "case " << index;
    EXPECT_EQ(workspace.stats().peak, 5120) << "case " << index;
  }
}

TEST_P(Policies, AfterLearningALoopAllocatesNothing) {
  Workspace workspace(device(), {.overallocation = 0, .learning = Learning::over_time}, stream());
  EXPECT_EQ(cycle(workspace, {80, 8}).spilled, 512);
  EXPECT_EQ(workspace.stats().spilled, 0);
  workspace.learn();
  EXPECT_EQ(workspace.stats().capacity, 512);

  const std::int64_t allocations = buffer_allocations() + heap_allocations();
  for (int turn = 0; turn < 10; ++turn) EXPECT_EQ(cycle(workspace, {80}).offset, 256);
  EXPECT_EQ(buffer_allocations() + heap_allocations(), allocations);
  EXPECT_EQ(workspace.stats().offset, 0);
  EXPECT_EQ(workspace.stats().cycles, 11);

  const Workspace::Scope scope(workspace);
  EXPECT_THAT([&] { workspace.learn(); }, fails_with(invalid, "scope is open"));
}

TEST_P(Policies, InnerScopesGiveBackTheirSpillsAndCountOnce) {
  for (const auto reset : {Options::Reset::scope, Options::Reset::cyclic}) {
    Workspace workspace(device(), {.overallocation = 0, .reset = reset}, stream());
    {
      Workspace::Scope outer(workspace);
      static_cast<void>(outer.allocate(DType::uint8, 1));
      for (int turn = 0; turn < 3; ++turn) EXPECT_EQ(cycle(workspace, {512}).spilled, 768);
    }
    EXPECT_EQ(workspace.stats().capacity, reset == Options::Reset::scope ? 768 : 1024);
  }
}

TEST_P(Policies, OneThatCannotGrowCountsThatAndGoesOnSpilling) {
  Workspace workspace(device(), {.min_bytes = std::size_t{1} << 51}, stream());
  for (int turn = 0; turn < 3; ++turn) EXPECT_EQ(cycle(workspace, {1}).spilled, 256);
  cycle(workspace, {});
  EXPECT_EQ(workspace.stats().failed_growths, 3);

  Workspace asked(device(), {.min_bytes = std::size_t{1} << 51, .learning = Learning::over_time}, stream());
  cycle(asked, {1});
  EXPECT_THAT([&] { asked.learn(); }, fails_with(ErrorCode::out_of_memory, "2251799813685248"));
}

TEST_P(Policies, ACyclicOneFollowsALongerTimeSeries) {
  for (const auto& [bytes, spilled, block, later_block] :
       {std::array<std::int64_t, 4>{4000, 4096, 5376, 8192}, {8000, 8192, 10752, 15872}}) {
    Workspace workspace(device(), time_series, stream());
    cycle(workspace, {bytes});
    EXPECT_EQ(workspace.stats().spilled, spilled);
    EXPECT_EQ(workspace.stats().capacity, 4 * block);
    for (int turn = 0; turn < 100; ++turn) cycle(workspace, {bytes * 3 / 2});
    const WorkspaceStats stats = workspace.stats();
    EXPECT_THAT((std::array{stats.block, stats.capacity, stats.spilled, stats.held}),
                ElementsAre(later_block, 4 * later_block, 0, 0));
  }
}

TEST_P(Policies, ACyclicOneHoldsOversizeRequestsUntilItIsSafeToGrow) {
  constexpr std::size_t usual = 819200;
  constexpr std::size_t small = 1064960;
  constexpr std::size_t large = 2129920;
  // The cycle, and after it the block, the offset, and the held bytes in usual requests.
  const std::vector<std::array<std::size_t, 4>> rows{
      {1, small, 0, 0},      {2, small, small, 0},     {3, small, small, 2}, {4, small, small, 3},
      {5, small, small, 4},  {12, small, small, 11},   {13, large, 0, 8},    {17, large, 4 * large, 4},
      {18, large, large, 4}, {21, large, 4 * large, 0}};
  Workspace workspace(device(), time_series, stream());
  std::size_t done = 0;
  for (const auto& [cycles, block, offset, held] : rows) {
    while (done < cycles) cycle(workspace, {static_cast<std::int64_t>(++done == 3 ? 2 * usual : usual)});
    const WorkspaceStats stats = workspace.stats();
    EXPECT_THAT((std::array{stats.block, stats.capacity, stats.offset, stats.held}),
                ElementsAre(block, 4 * block, offset, held * usual))
        << "after cycle " << cycles;
  }
}

TEST(WorkspaceOptions, ContradictionsAreRefused) {
  const std::vector<std::pair<Options, const char*>> cases{
      {{.initial_bytes = SIZE_MAX}, "cannot hold"},
      {{.initial_bytes = 1024, .max_bytes = 512}, "max_bytes"},
      {{.initial_bytes = 1000, .max_bytes = 1000}, "max_bytes"},
      {{.initial_bytes = 512, .max_bytes = 512, .overallocation = 1, .reset = Options::Reset::cyclic},
       "each block"},
      {{.max_bytes = 100}, "256 bytes"},
      {{.overallocation = std::nan("")}, "overallocation"},
      {{.reset = Options::Reset::cyclic}, "spare blocks"},
      {{.spill = Spill::reallocate, .learning = Learning::never}, "needs learning"},
      {{.learning_cycles = 2}, "over time"},
      {{.spill = Spill::reallocate, .file = "unused"}, "reallocated"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { const Workspace workspace(Device::cpu(), bad.first, nullptr); },
                fails_with(invalid, bad.second));
  }
  EXPECT_THAT([] { const Workspace workspace(Device::cuda(), {.file = "unused"}, nullptr); },
              fails_with(invalid, "CPU"));
}

Options named(const char* name) { return {.name = name, .initial_bytes = 4096}; }

TEST_P(NamedWorkspaces, NestBorrowAndScopeOut) {
  Workspace first(device(), named("first"), stream());
  Workspace second(device(), named("second"), stream());
  const auto five_floats = [&] { return Scratch::make(device(), DType::float32, 5, stream()); };
  const auto offsets = [&] { return std::array{first.stats().offset, second.stats().offset}; };
  EXPECT_THAT([&] { const Workspace::Borrow borrow(first); }, fails_with(invalid, "no open scope"));

  const Workspace::Scope outer(first);
  std::vector<Scratch> lasting{five_floats()};
  {
    const Workspace::Scope inner(second);
    five_floats();
    EXPECT_THAT(offsets(), ElementsAre(256, 256));
    {
      const Workspace::Borrow borrow(first);
      EXPECT_EQ(Workspace::current(), &first);
      lasting.push_back(five_floats());
      EXPECT_THAT([&] { const Workspace::Borrow again(first); }, fails_with(invalid, "already borrowed"));
    }
    {
      const Workspace::ScopeOut out;
      EXPECT_EQ(Workspace::current(), nullptr);
      lasting.push_back(five_floats());
    }
    EXPECT_THAT(offsets(), ElementsAre(512, 256));
    EXPECT_EQ(Workspace::current(), &second);
    const Workspace::Scope reentered(first);
    EXPECT_NE(five_floats().view().data, lasting[0].view().data);
  }
  EXPECT_THAT(offsets(), ElementsAre(512, 0));
  for (const Scratch& scratch : lasting) EXPECT_EQ(scratch.view().size, 5);
}

TEST_P(NamedWorkspaces, BelongToOneThread) {
  std::optional<Workspace> mine(std::in_place, device(), named("shared name"), stream());
  EXPECT_THAT([&] { const Workspace twin(device(), named("shared name"), stream()); },
              fails_with(invalid, "already has"));
  {
    const Workspace::Scope scope(*mine);
    Workspace unnamed(device(), {}, stream());
    const Workspace::Scope never_current(unnamed);
    EXPECT_EQ(Workspace::current(), &*mine);
    std::thread([&] {
      EXPECT_EQ(Workspace::current(), nullptr);
      EXPECT_EQ(Workspace::find("shared name"), nullptr);
      Workspace own(device(), named("shared name"), stream());
      EXPECT_EQ(Workspace::find("shared name"), &own);
      EXPECT_THAT([&] { const Workspace::Scope foreign(*mine); }, fails_with(invalid, "another thread's"));
    }).join();
  }
  EXPECT_EQ(Workspace::find("shared name"), &*mine);
  mine.reset();
  EXPECT_EQ(Workspace::find("shared name"), nullptr);
}

TEST_P(NamedWorkspaces, CopiesOutlastTheirScope) {
  const Buffer values = upload<float>({1, 2, 3, 4, 5, 6, 7, 8}, device());
  const OwnedStream other_stream(device());
  Workspace parent(device(), named("parent"), other_stream.get());
  Workspace child(device(), named("child"), stream());
  Workspace on_host(device(), {.initial_bytes = 256, .location = Options::Location::host}, stream());
  std::deque<Stall> stalls;
  std::int64_t last = 0;
  // Each gets a value of its own, which arrives late.
  const auto filled = [&](const Scratch& scratch) {
    stalls.emplace_back(device(), Seconds(0.02), stream());
    copy(values.view().slice(last++, 1), scratch.view(), stream());
    return scratch;
  };
  const auto in = [&](Workspace::Scope& scope) { return filled(scope.allocate(DType::float32, 1)); };
  const auto ordinary = [&] {
    const Workspace::ScopeOut out;
    return filled(Scratch::make(device(), DType::float32, 1, stream()));
  };
  std::vector<Scratch> copies;
  std::vector<Buffer> detached;
  {
    Workspace::Scope alone(child);
    detached.push_back(in(alone).detach());
    detached.push_back(ordinary().detach());
    copies.push_back(in(alone).to_parent());
  }
  const Workspace::Scope host_scope(on_host);
  const Workspace::Scope outer(parent);
  cycle(parent, {256});
  copies.push_back(ordinary().to(parent));
  {
    Workspace::Scope inner(child);
    copies.push_back(in(inner).to(on_host));
    copies.push_back(in(inner).to_parent());
    EXPECT_EQ(parent.stats().offset, 512);
    synchronize(device(), other_stream.get());
    copies.push_back(in(inner).to_parent());
  }
  cycle(child, {1024});
  {
    Workspace::Scope same_workspace(parent, stream());
    copies.push_back(in(same_workspace).to_parent());
  }
  cycle(parent, {1024});
  float expected = 0;
  for (const Buffer& copy : detached) EXPECT_THAT(download(copy.view(), stream()), ElementsAre(++expected));
  for (const Scratch& copy : copies) {
    EXPECT_THAT(download(copy.view(), other_stream.get()), ElementsAre(++expected));
  }
}

TEST_P(NamedWorkspaces, TheCurrentOneRefusesAnotherDeviceOrStream) {
  Workspace workspace(device(), named("current"), stream());
  const Workspace::Scope scope(workspace);
  EXPECT_THAT([&] { return Scratch::make(Device::cuda(7), DType::uint8, 1, stream()); },
              fails_with(invalid, "not on cuda:7"));
  if (!device().is_cuda()) return;
  EXPECT_THAT([&] { return Scratch::make(device(), DType::uint8, 1, nullptr); },
              fails_with(invalid, "another stream"));
}

GRADWIRE_ON_ALL_DEVICES(Policies);
GRADWIRE_ON_ALL_DEVICES(NamedWorkspaces);

}  // namespace
}  // namespace gradwire::test
