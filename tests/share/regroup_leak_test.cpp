// Descriptors, threads and memory stay flat while ranks leave and join.

#include <cstdlib>
#include <filesystem>

#include "share/regroup_rig.hpp"
#include "support/gpu_counter.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// Collective. Rank 0 gets its descriptors, threads, bytes on the heap and allocations on the GPU.
std::array<std::int64_t, 4> usage_of(Transport& world) {
  // Where ranks are threads, the others stand still meanwhile.
  barrier(world);
  std::array<std::int64_t, 4> usage{};
  if (world.rank() == 0) {
    usage = {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), heap_bytes(), live_gpu_allocations};
  }
  barrier(world);
  return usage;
}

/// What malloc's caches hold counts as in use, and those of five ranks slowly take about 100 KiB more.
auto is_no_more_than(const std::array<std::int64_t, 4>& usage) {
  const auto [descriptors, threads, bytes, gpu_allocations] = usage;
  return testing::ElementsAre(descriptors, threads, testing::Le(bytes + (192 << 10)), gpu_allocations);
}

/// GRADWIRE_REGROUPS sets the count for every transport.
int measured_regroups(const Transport& transport) {
  if (const char* regroups = std::getenv("GRADWIRE_REGROUPS")) return std::stoi(regroups);
  return starts_slowly(transport) ? 20 : 200;
}

TEST_P(Regroups, DescriptorsThreadsAndMemoryStayFlat) {
  on_ranks([](Peer world, Stream stream) {
    SharerRig rig(world, stream, {{"weight", 67 * 73, DType::float32, {67, 73}}},
                  {.exchange = Exchange::sharded, .threads = 1});
    rig.group({{0}});
    const Floats values = Gradients(Pattern::gaussian, *world).next(rig.size());
    const auto usage_after = [&](int regroups) {
      for (int left = regroups - 1; left >= 0; --left) {
        const bool is_member = left % 2 == 0 || world->rank() != left % ranks();
        const std::shared_ptr<Transport> group = launcher().split(*world, is_member, test_timeout);
        if (!is_member) continue;
        rig.sharer.regroup(group, {}, stream);
        if (left % 5 == 0) static_cast<void>(rig.result_of(values));
      }
      return usage_of(*world);
    };
    const auto warm = usage_after(starts_slowly(*world) ? 6 : 20);
    EXPECT_EQ(warm.back() > 0, world->device().is_cuda() && world->rank() == 0);
    EXPECT_THAT(usage_after(measured_regroups(*world)), is_no_more_than(warm));
  });
}

TEST_P(Regroups, TheyStayFlatWhenTransportsFail) {
  on_ranks([](Peer world, Stream stream) {
    Job job(*world, stream, {.bits = 8, .exchange = Exchange::gather});
    const auto usage_after = [&](int losses) {
      for (int loss = 0; loss < losses; ++loss) {
        gather_for_a_loss(job);
        job.transport->reserve(std::size_t{4} << 20U);
        job.step();
        lose_in_mid_step(job, world->rank() != victim);
      }
      // MPI's next start frees what was sent to the victim.
      job.regroup(true);
      return usage_of(*world);
    };
    const bool is_quick = has_quick_steps(*world);
    const auto warm = usage_after(is_quick ? 20 : 1);
    EXPECT_THAT(usage_after(is_quick ? 200 : 2), is_no_more_than(warm));
  });
}

}  // namespace
}  // namespace gradwire::test
