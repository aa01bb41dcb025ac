#include "gradwire/workspace.hpp"

#include <unistd.h>

#include <array>
#include <deque>
#include <fstream>
#include <list>
#include <numeric>

#include "gradwire/allocators.hpp"
#include "support/devices.hpp"
#include "support/heap_counter.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

using Workspaces = DeviceTest;
using Options = WorkspaceOptions;
using testing::ElementsAre;
constexpr auto invalid = ErrorCode::invalid_argument;

TEST(WorkspacePlans, RoundEachRequestUpToTheAlignment) {
  for (std::int64_t size = 0; size <= 513; ++size) {
    const std::size_t bytes = Workspace::required_bytes(std::array{ScratchSpec{DType::uint8, size}});
    EXPECT_EQ(bytes % Buffer::alignment, 0);
    EXPECT_GE(bytes, size);
    EXPECT_LT(bytes, size + Buffer::alignment);
    const ScratchSpec again{DType::uint8, static_cast<std::int64_t>(bytes)};
    EXPECT_EQ(Workspace::required_bytes({&again, 1}), bytes);
  }
}

TEST(WorkspacePlans, RefuseImpossibleSizes) {
  const auto plan = [](std::vector<ScratchSpec> specs) { return Workspace::required_bytes(specs); };
  const ScratchSpec half_of_everything{DType::uint8, std::int64_t{1} << 52};
  EXPECT_THAT([&] { return plan({{DType::float32, -1}}); }, fails_with(invalid, "-1 float32"));
  EXPECT_THAT([&] { return plan({{DType::float64, INT64_MAX / 4}}); }, fails_with(invalid, "float64"));
  EXPECT_THAT([&] { return plan({half_of_everything, half_of_everything}); }, fails_with(invalid, "bytes"));
}

TEST_P(Workspaces, RequiredBytesFitAndLessDoesNot) {
  const std::array<ScratchSpec, 4> plan{
      {{DType::float64, 1}, {DType::uint8, 257}, {DType::int32, 0}, {DType::float32, 64}}};
  const auto run = [&](std::size_t bytes) {
    Workspace workspace(device(), Options::fixed(bytes), stream());
    Workspace::Scope scope(workspace);
    for (const ScratchSpec& spec : plan) {
      const View view = scope.allocate(spec.dtype, spec.size).view();
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(view.data) % Buffer::alignment, 0);
      EXPECT_EQ(view.size, spec.size);
      EXPECT_EQ(view.dtype, spec.dtype);
      EXPECT_EQ(view.device, device());
    }
  };
  const std::size_t bytes = Workspace::required_bytes(plan);
  run(bytes);
  EXPECT_THAT([&] { run(bytes - 256); }, fails_with(ErrorCode::out_of_memory, "0 of 768 left"));
}

TEST_P(Workspaces, ReuseFollowsTheStream) {
  const Buffer source = upload<float>({1, 2, 3, 4, 5, 6}, device());
  const Buffer target = Buffer::zeros(device(), DType::float32, 6);
  Workspace workspace(device(), Options::fixed(512), stream());
  Workspace::Scope outer(workspace);
  const Scratch kept = outer.allocate(DType::float32, 2);
  copy(source.view().slice(4, 2), kept.view(), stream());
  for (const std::int64_t offset : {0, 2}) {
    Workspace::Scope inner(workspace);
    const Scratch relay = inner.allocate(DType::float32, 2);
    copy(source.view().slice(offset, 2), relay.view(), stream());
    copy(relay.view(), target.view().slice(offset, 2), stream());
  }
  copy(kept.view(), target.view().slice(4, 2), stream());
  EXPECT_THAT(download(target.view(), stream()), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_P(Workspaces, AHandleIsStaleAfterItsScopeEvenAtTheSameAddress) {
  for (const auto reset : {Options::Reset::scope, Options::Reset::cyclic}) {
    Workspace workspace(device(), {.initial_bytes = 256, .overallocation = 0, .reset = reset}, stream());
    const void* address = nullptr;
    const Scratch stale = [&] {
      Workspace::Scope scope(workspace);
      const Scratch scratch = scope.allocate(DType::float32, 1);
      address = scratch.view().data;
      return scratch;
    }();
    EXPECT_THAT([&] { return stale.view(); }, fails_with(invalid, "scope had ended"));
    Workspace::Scope scope(workspace);
    EXPECT_EQ(scope.allocate(DType::float32, 1).view().data, address);
    EXPECT_THAT([&] { return stale.view(); }, fails_with(invalid, "scope had ended"));
    EXPECT_THAT([&] { return stale.detach(); }, fails_with(invalid, "scope had ended"));
  }
}

TEST_P(Workspaces, AScopeOnAnotherStreamWaitsForTheLastOnesWork) {
  const Buffer source = upload<std::int32_t>({1, 2}, device());
  const Buffer received = Buffer::zeros(device(), DType::int32, 2);
  const OwnedStream sender(device());
  const OwnedStream overwriter(device());
  Workspace workspace(device(), Options::fixed(256), stream());
  std::optional<Stall> stall;
  {
    Workspace::Scope scope(workspace, sender.get());
    const Scratch message = scope.allocate(DType::int32, 2);
    copy(source.view(), message.view(), sender.get());
    synchronize(device(), sender.get());
    stall.emplace(device(), Seconds(0.05), sender.get());
    copy(message.view(), received.view(), sender.get());
  }
  {
    Workspace::Scope scope(workspace, overwriter.get());
    zero(scope.allocate(DType::int32, 2).view(), overwriter.get());
  }
  synchronize(device(), overwriter.get());
  EXPECT_THAT(download<std::int32_t>(received.view(), stream()), ElementsAre(1, 2));
}

TEST_P(Workspaces, AnOuterScopeWaitsForTheInnerStreamThatHadItsMemory) {
  const Buffer source = upload<std::int32_t>({1, 2}, device());
  const Buffer received = Buffer::zeros(device(), DType::int32, 2);
  const OwnedStream sender(device());
  Workspace workspace(device(), Options::fixed(256), stream());
  std::optional<Stall> stall;
  Workspace::Scope outer(workspace);
  const Workspace::Scope middle(workspace, sender.get());
  {
    Workspace::Scope inner(workspace);
    const Scratch message = inner.allocate(DType::int32, 2);
    copy(source.view(), message.view(), sender.get());
    synchronize(device(), sender.get());
    stall.emplace(device(), Seconds(0.05), sender.get());
    copy(message.view(), received.view(), sender.get());
  }
  zero(outer.allocate(DType::int32, 2).view(), stream());
  synchronize(device(), stream());
  EXPECT_THAT(download<std::int32_t>(received.view(), sender.get()), ElementsAre(1, 2));
}

TEST_P(Workspaces, TheHostDoesNotOverwriteWhatTheDeviceStillReads) {
  for (const double spare_blocks : {0, 1}) {
    const Buffer received = Buffer::zeros(device(), DType::int32, 8);
    Workspace workspace(device(),
                        {.initial_bytes = 512,
                         .overallocation = spare_blocks,
                         .spill = Options::Spill::fail,
                         .reset = spare_blocks > 0 ? Options::Reset::cyclic : Options::Reset::scope,
                         .location = Options::Location::host},
                        stream());
    const Stall stall(device(), Seconds(0.05), stream());
    for (int value = 0; value < 8;) {
      const Workspace::Scope cycle(workspace);
      for (int turn = 0; turn < 2; ++turn, ++value) {
        Workspace::Scope scope(workspace);
        const View staged = scope.allocate(DType::int32, 1).view();
        *staged.as<std::int32_t>() = value + 1;
        copy(staged, received.view().slice(value, 1), stream());
      }
    }
    EXPECT_THAT(download<std::int32_t>(received.view(), stream()), ElementsAre(1, 2, 3, 4, 5, 6, 7, 8));
  }
}

TEST_P(Workspaces, AMirroredOneHasTwoSidesEvenForSpills) {
  Workspace workspace(device(),
                      {.initial_bytes = 512, .overallocation = 0, .location = Options::Location::mirrored},
                      stream());
  Workspace::Scope scope(workspace);
  std::vector<Scratch> parts;
  for (const float value : {1.0F, 2.0F, 3.0F}) {
    const Scratch& part = parts.emplace_back(scope.allocate(DType::float32, 1));
    *part.host_view().as<float>() = value;
    copy(part.host_view(), part.view(), stream());
  }
  synchronize(device(), stream());
  for (const Scratch& part : parts) *part.host_view().as<float>() *= 10;
  for (int index = 0; index < 3; ++index) {
    EXPECT_THAT(download(parts[index].view(), stream()), ElementsAre(index + 1));
    EXPECT_EQ(*parts[index].host_view().as<float>(), 10 * (index + 1));
  }
  EXPECT_EQ(workspace.stats().spilled, 256);
}

TEST(FileWorkspaces, KeepTheirContentsAndTheirLength) {
  const std::filesystem::path path = testing::TempDir() + "gradwire workspace " + std::to_string(getpid());
  const auto first_float = [&](std::size_t bytes, std::optional<float> write) {
    Workspace workspace(Device::cpu(), {.initial_bytes = bytes, .file = path}, nullptr);
    EXPECT_EQ(workspace.stats().capacity, bytes == 0 ? 1024 : bytes);
    Workspace::Scope scope(workspace);
    float& value = *scope.allocate(DType::float32, 1).view().as<float>();
    return value = write.value_or(value);
  };
  EXPECT_THAT([&] { first_float(0, {}); }, fails_with(ErrorCode::io, "No such file"));
  first_float(1024, 2.5F);
  float stored = 0;
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(&stored), sizeof stored);
  EXPECT_EQ(stored, 2.5F);
  EXPECT_EQ(first_float(256, {}), 2.5F);
  EXPECT_EQ(first_float(0, {}), 2.5F);
  std::filesystem::remove(path);
}

TEST_P(Workspaces, ServeStandardContainers) {
  Workspace workspace(device(), {.initial_bytes = 1 << 16, .location = Options::Location::host}, stream());
  Workspace::Scope scope(workspace);
  ScratchResource resource(scope);
  const std::int64_t allocations = buffer_allocations() + heap_allocations();
  std::pmr::vector<int> numbers(&resource);
  std::list<int, ScratchAllocator<int>> linked{ScratchAllocator<int>(scope)};
  for (int number = 0; number < 100; ++number) linked.push_back(numbers.emplace_back(number));
  const auto aligned = reinterpret_cast<std::uintptr_t>(resource.allocate(1, 4096));
  EXPECT_EQ(buffer_allocations() + heap_allocations(), allocations);
  EXPECT_EQ(aligned % 4096, 0);
  EXPECT_EQ(std::accumulate(numbers.begin(), numbers.end(), 0), 4950);
  EXPECT_TRUE(std::ranges::equal(numbers, linked));
}

TEST_P(Workspaces, ScopesMustNest) {
  Workspace workspace(device(), Options::fixed(1024), stream());
  std::deque<Workspace::Scope> scopes;
  while (scopes.size() < Workspace::max_depth) scopes.emplace_back(workspace);
  EXPECT_THAT([&] { const Workspace::Scope deeper(workspace); }, fails_with(invalid, "32 deep"));

  const Scratch inner = scopes.back().allocate(DType::uint8, 1);
  scopes.pop_front();
  EXPECT_THAT([&] { return inner.view(); }, fails_with(invalid, "scope had ended"));
  EXPECT_THAT([&] { return scopes.back().allocate(DType::uint8, 1); }, fails_with(invalid, "has ended"));

  Workspace::Scope fresh(workspace);
  const Scratch scratch = fresh.allocate(DType::uint8, 1);
  scopes.clear();
  EXPECT_EQ(scratch.view().size, 1);
  EXPECT_EQ(workspace.stats().offset, 256);
}

TEST_P(Workspaces, CountTheirUseAndAllocateNothing) {
  Workspace workspace(device(), Options::fixed(4096), stream());
  const std::int64_t allocations = buffer_allocations() + heap_allocations();
  Workspace::Scope outer(workspace);
  static_cast<void>(outer.allocate(DType::float32, 1));
  for (const std::int64_t size : {300, 100}) {
    Workspace::Scope inner(workspace);
    static_cast<void>(inner.allocate(DType::float32, size).view());
  }
  EXPECT_EQ(buffer_allocations() + heap_allocations(), allocations);

  EXPECT_THAT([&] { return outer.allocate(DType::uint8, 4096); },
              fails_with(ErrorCode::out_of_memory, "4096"));
  const WorkspaceStats stats = workspace.stats();
  EXPECT_EQ(stats.capacity, 4096);
  EXPECT_EQ(stats.offset, 256);
  EXPECT_EQ(stats.peak, 256 + 1280);
  EXPECT_EQ(stats.requests, 3);
  EXPECT_EQ(stats.spills, 0);
}

GRADWIRE_ON_ALL_DEVICES(Workspaces);

}  // namespace
}  // namespace gradwire::test
