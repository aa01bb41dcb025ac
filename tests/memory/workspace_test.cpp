#include "gradwire/workspace.hpp"

#include <array>
#include <deque>

#include "support/devices.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using Workspaces = DeviceTest;
using testing::ElementsAre;
constexpr auto invalid = ErrorCode::invalid_argument;

TEST(WorkspacePlans, RoundEachRequestUpToTheAlignment) {
  for (std::int64_t size = 0; size <= 513; ++size) {
    const std::size_t bytes = Workspace::required_bytes(std::array{ScratchSpec{DType::uint8, size}});
    EXPECT_EQ(bytes % Buffer::alignment, 0);
    EXPECT_GE(bytes, size);
    EXPECT_LT(bytes, size + Buffer::alignment);
  }
}

TEST(WorkspacePlans, RefuseImpossibleSizes) {
  const auto plan = [](std::vector<ScratchSpec> specs) { return Workspace::required_bytes(specs); };
  const ScratchSpec half_of_everything{DType::uint8, std::int64_t{1} << 62};
  EXPECT_THAT([&] { return plan({{DType::float32, -1}}); }, fails_with(invalid, "-1 float32"));
  EXPECT_THAT([&] { return plan({{DType::float64, INT64_MAX / 4}}); }, fails_with(invalid, "float64"));
  EXPECT_THAT([&] { return plan({half_of_everything, half_of_everything}); }, fails_with(invalid, "bytes"));
}

TEST_P(Workspaces, RequiredBytesFitAndOneLessDoesNot) {
  const std::array<ScratchSpec, 4> plan{
      {{DType::float64, 1}, {DType::uint8, 257}, {DType::int32, 0}, {DType::float32, 64}}};
  const auto run = [&](std::size_t bytes) {
    Workspace workspace(device(), bytes, stream());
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
  EXPECT_THAT([&] { run(bytes - 1); }, fails_with(ErrorCode::out_of_memory, "255 of 1023 left"));
}

TEST_P(Workspaces, ReuseFollowsTheStream) {
  const Buffer source = upload<float>({1, 2, 3, 4, 5, 6}, device());
  const Buffer target = Buffer::zeros(device(), DType::float32, 6);
  Workspace workspace(device(), 512, stream());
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
  Workspace workspace(device(), 256, stream());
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
}

TEST_P(Workspaces, ScopesMustNest) {
  Workspace workspace(device(), 1024, stream());
  std::deque<Workspace::Scope> scopes;
  while (scopes.size() < Workspace::max_depth) scopes.emplace_back(workspace);
  EXPECT_THAT([&] { const Workspace::Scope deeper(workspace); }, fails_with(invalid, "32 deep"));
  EXPECT_THAT([&] { return scopes.front().allocate(DType::uint8, 1); }, fails_with(invalid, "innermost"));

  const Scratch inner = scopes.back().allocate(DType::uint8, 1);
  scopes.pop_front();
  EXPECT_THAT([&] { return inner.view(); }, fails_with(invalid, "scope had ended"));
  EXPECT_THAT([&] { return scopes.back().allocate(DType::uint8, 1); }, fails_with(invalid, "innermost"));

  Workspace::Scope fresh(workspace);
  const Scratch scratch = fresh.allocate(DType::uint8, 1);
  scopes.clear();
  EXPECT_EQ(scratch.view().size, 1);
  EXPECT_EQ(workspace.stats().in_use, 256);
}

TEST_P(Workspaces, CountTheirUseAndAllocateNothing) {
  Workspace workspace(device(), 4096, stream());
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
  EXPECT_EQ(stats.in_use, 256);
  EXPECT_EQ(stats.peak, 256 + 1280);
  EXPECT_EQ(stats.allocations, 3);
  EXPECT_EQ(stats.scopes, 3);
}

GRADWIRE_ON_ALL_DEVICES(Workspaces);

}  // namespace
}  // namespace gradwire::test
