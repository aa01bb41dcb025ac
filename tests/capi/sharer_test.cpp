// What only a C caller can get wrong. tests/python covers what the Sharer computes through this interface.

#include <array>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

#include "capi/checks.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using TransportHandle = std::unique_ptr<gradwire_transport, decltype(&gradwire_transport_destroy)>;
using SharerHandle = std::unique_ptr<gradwire_sharer, decltype(&gradwire_sharer_destroy)>;
using BucketHandle = std::unique_ptr<gradwire_bucket, decltype(&gradwire_bucket_destroy)>;

constexpr std::int64_t elements = 4096;
constexpr std::array<gradwire_tensor_spec, 2> tensors{{{"weight", elements}, {"bias", elements}}};

TransportHandle alone() {
  gradwire_transport* transport = nullptr;
  expect_ok(gradwire_transport_create_in_process(cpu, 1, 0, &transport));
  return {transport, gradwire_transport_destroy};
}

/// Its transport's handle is gone when it returns.
SharerHandle lone_sharer(std::int64_t count = 2) {
  const gradwire_sharer_options options{.size = sizeof options, .exchange = GRADWIRE_EXCHANGE_GATHER};
  gradwire_sharer* sharer = nullptr;
  expect_ok(gradwire_sharer_create(alone().get(), tensors.data(), count, &options, &sharer));
  return {sharer, gradwire_sharer_destroy};
}

BucketHandle bucket_of_both(const SharerHandle& sharer) {
  gradwire_bucket* bucket = nullptr;
  expect_ok(gradwire_bucket_create(sharer.get(), std::array<std::int64_t, 2>{0, 1}.data(), 2, &bucket));
  return {bucket, gradwire_bucket_destroy};
}

struct Gradients {
  std::vector<float> values = std::vector<float>(2 * elements, 1);
  std::array<gradwire_view, 2> views{{{values.data(), elements}, {&values[elements], elements}}};
};

TEST(CSharer, BadArgumentsAreRefusedAndChangeNothing) {
  const SharerHandle handle = lone_sharer();
  gradwire_sharer* sharer = handle.get();
  Gradients gradients;
  const gradwire_view* views = gradients.views.data();
  float* values = gradients.values.data();
  gradwire_bucket* bucket = nullptr;
  std::int64_t number = -1;
  gradwire_resumed resumed{.size = sizeof resumed};
  const gradwire_bytes missing{nullptr, 8};

  expect_refused(gradwire_sharer_average(nullptr, views, 2, nullptr), "sharer is null");
  expect_refused(gradwire_sharer_average(sharer, nullptr, 2, nullptr), "gradients is null");
  expect_refused(gradwire_sharer_average(sharer, views, 3, nullptr), "3 gradients for 2");
  expect_refused(gradwire_sharer_start(sharer, nullptr, views, 2, nullptr), "bucket is null");
  expect_refused(gradwire_bucket_create(sharer, &number, 1, &bucket), "there is no tensor");
  expect_refused(gradwire_bucket_create(sharer, nullptr, 1, &bucket), "tensors is null");
  expect_refused(gradwire_sharer_give_back(sharer, 2, views, nullptr), "no tensor 2 among 2");
  expect_refused(gradwire_sharer_give_back(sharer, 0, nullptr, nullptr), "result is null");
  expect_refused(gradwire_sharer_read(sharer, 2, 0, values, elements, nullptr), "unknown account 2");
  expect_refused(gradwire_sharer_read(sharer, GRADWIRE_RESIDUAL, 0, values, 5, nullptr), "room for 5");
  expect_refused(gradwire_sharer_read(sharer, GRADWIRE_RESIDUAL, 0, nullptr, elements, nullptr), "is null");
  expect_refused(gradwire_sharer_copy_residuals(sharer, nullptr, 2, nullptr), "targets is null");
  expect_refused(gradwire_sharer_copy_residuals(sharer, views, 1, nullptr), "1 targets for 2");
  expect_refused(gradwire_sharer_get_state(sharer, nullptr, nullptr), "state is null");
  expect_refused(gradwire_sharer_restore(sharer, &missing, 1, &resumed, nullptr), "a state is null");
  expect_refused(gradwire_sharer_save(sharer, nullptr, nullptr, 0, nullptr), "directory is null");
  expect_refused(gradwire_sharer_load(sharer, "", nullptr, nullptr), "resumed is null");
  gradwire_regrouped regrouped{.size = sizeof regrouped};
  expect_refused(gradwire_sharer_regroup(sharer, nullptr, 0, &regrouped, nullptr), "transport is null");
  expect_refused(gradwire_sharer_regroup(sharer, alone().get(), 0, nullptr, nullptr), "regrouped is null");
  expect_refused(gradwire_sharer_get_shard(sharer, 0, 1, &number, &number), "no rank 1");

  gradwire_sharer_stats stats{.size = sizeof stats};
  expect_ok(gradwire_sharer_get_stats(sharer, &stats, nullptr, nullptr));
  EXPECT_EQ(stats.steps, 0);
  EXPECT_THAT(gradients.values, testing::Each(1));
}

TEST(CSharer, ByDefaultAFactorOfZeroUndoesAStep) {
  const SharerHandle sharer = lone_sharer();
  std::vector<float> owed(elements);
  const auto step_and_read = [&](const std::function<gradwire_status()>& tell) {
    Gradients gradients;
    std::iota(gradients.values.begin(), gradients.values.end(), 0.0F);
    expect_ok(gradwire_sharer_average(sharer.get(), gradients.views.data(), 2, nullptr));
    expect_ok(tell());
    expect_ok(gradwire_sharer_read(sharer.get(), GRADWIRE_RESIDUAL, 1, owed.data(), elements, nullptr));
    return owed;
  };
  const std::array factors{1.0F, 0.0F};
  const auto nothing = testing::Each(0);
  EXPECT_THAT(step_and_read([&] { return gradwire_sharer_applied_value(sharer.get(), 0, nullptr); }),
              nothing);
  EXPECT_THAT(
      step_and_read([&] { return gradwire_sharer_applied(sharer.get(), factors.data(), 2, nullptr); }),
      nothing);
  EXPECT_THAT(
      step_and_read([&] { return gradwire_sharer_applied(sharer.get(), factors.data(), 1, nullptr); }),
      testing::Not(nothing));
}

TEST(CSharer, TheBudgetIsSetAndReadByIndex) {
  const SharerHandle handle = lone_sharer();
  gradwire_sharer* sharer = handle.get();
  const std::array<std::int64_t, 2> indices{1, 2};
  gradwire_budget budget{.size = sizeof budget};
  std::array<double, 2> bits{};
  expect_refused(gradwire_sharer_set_bits(sharer, 4, indices.data(), 2, nullptr), "no tensor 2 among 2");
  expect_refused(gradwire_sharer_set_bits(sharer, 4, nullptr, 1, nullptr), "tensors is null");
  expect_refused(gradwire_sharer_set_bits(sharer, 0, nullptr, 0, nullptr), "bits must be");
  expect_refused(gradwire_sharer_get_budget(sharer, &budget, bits.data(), 1), "room for 1");
  expect_ok(gradwire_sharer_set_bits(sharer, GRADWIRE_BITS_AUTO, nullptr, 0, nullptr));
  expect_ok(gradwire_sharer_set_bits(sharer, GRADWIRE_BITS_DENSE, indices.data(), 1, nullptr));
  expect_ok(gradwire_sharer_get_budget(sharer, &budget, bits.data(), 2));
  EXPECT_THAT(bits, testing::ElementsAre(1, GRADWIRE_BITS_DENSE));
  EXPECT_EQ(budget.measuring, 1);
}

TEST(CSharer, ShapesAreCheckedAndHealthFitsTheCallersStruct) {
  const std::array<std::int64_t, 2> sizes{64, 65};
  const std::array<gradwire_shape, 2> shapes{{{sizes.data(), 2}, {nullptr, 0}}};
  const gradwire_sharer_options options{.size = sizeof options, .shapes = shapes.data()};
  gradwire_sharer* refused = nullptr;
  expect_refused(gradwire_sharer_create(alone().get(), tensors.data(), 2, &options, &refused),
                 "the shape 64x65");

  struct Newer {
    gradwire_health known;
    double unknown;
  };
  const SharerHandle sharer = lone_sharer();
  Gradients gradients;
  expect_ok(gradwire_sharer_average(sharer.get(), gradients.views.data(), 2, nullptr));
  Newer total{{.size = sizeof(Newer)}};
  std::array<Newer, 2> each{};
  expect_refused(gradwire_sharer_get_health(sharer.get(), &total.known, &each[0].known, 1, nullptr),
                 "room for 1");
  expect_ok(gradwire_sharer_get_health(sharer.get(), &total.known, &each[0].known, 2, nullptr));
  EXPECT_DOUBLE_EQ(total.known.gradient_norm, std::sqrt(2.0 * elements));
  EXPECT_DOUBLE_EQ(each[1].known.gradient_norm, std::sqrt(1.0 * elements));
}

TEST(CSharer, AWarmStepAllocatesNothing) {
  const SharerHandle sharer = lone_sharer();
  const Gradients gradients;
  for (int step = 0; step < 2; ++step) {  // The second begins with a review.
    expect_ok(gradwire_sharer_average(sharer.get(), gradients.views.data(), 2, nullptr));
  }
  const std::int64_t before = heap_allocations();
  expect_ok(gradwire_sharer_average(sharer.get(), gradients.views.data(), 2, nullptr));
  EXPECT_EQ(heap_allocations(), before);
}

TEST(CSharer, ABucketMayOutliveItsSharerButServesNoOther) {
  const Gradients gradients;
  SharerHandle sharer = lone_sharer();
  const BucketHandle bucket = bucket_of_both(sharer);
  expect_ok(gradwire_sharer_start(sharer.get(), bucket.get(), gradients.views.data(), 2, nullptr));
  for (const std::int64_t count : {1, 2}) {
    sharer = lone_sharer(count);
    expect_refused(gradwire_sharer_start(sharer.get(), bucket.get(), gradients.views.data(), 2, nullptr),
                   "another Sharer");
  }
}

TEST(CSharer, NewerStructsWorkUntilTheySetAnUnknownField) {
  const TransportHandle transport = alone();
  Newer<gradwire_sharer_options> options;
  Newer<gradwire_nd4j_options> nd4j;
  options.known.nd4j = &nd4j.known;
  gradwire_sharer* sharer = nullptr;
  const auto create = [&] {
    return gradwire_sharer_create(transport.get(), tensors.data(), 2, &options.known, &sharer);
  };
  for (std::int64_t* added : {&options.added, &nd4j.added}) {
    *added = 1;
    expect_refused(create(), "does not have");
    *added = 0;
  }
  ASSERT_EQ(create(), GRADWIRE_OK) << gradwire_last_error();
  const SharerHandle owner(sharer, gradwire_sharer_destroy);

  Newer<gradwire_sharer_stats> stats{.added = 5};
  expect_ok(gradwire_sharer_get_stats(sharer, &stats.known, nullptr, nullptr));
  EXPECT_FLOAT_EQ(stats.known.nd4j_threshold, 1e-4F);
  EXPECT_EQ(stats.added, 0);
  gradwire_route route{.size = sizeof route - 1};
  expect_refused(gradwire_sharer_get_route(sharer, &route), "route->size");
}

TEST(CSharer, OneRanksBadOptionFailsOnAll) {
  std::array<gradwire_transport*, 3> transports{};
  expect_ok(gradwire_transport_create_in_process(cpu, 3, 30, transports.data()));
  std::vector<std::jthread> threads;
  threads.reserve(transports.size());
  for (int rank = 0; rank < 3; ++rank) {
    threads.emplace_back([&transports, rank] {
      const gradwire_sharer_options options{.size = sizeof options, .exchange = rank == 1 ? 256 : 0};
      gradwire_sharer* sharer = nullptr;
      expect_refused(gradwire_sharer_create(transports[rank], tensors.data(), 2, &options, &sharer),
                     "unknown exchange 256");
    });
  }
  threads.clear();
  for (gradwire_transport* transport : transports) gradwire_transport_destroy(transport);
}

/// Rank 0 of 2, whose all_to_all counts its calls in `calls` and fails.
gradwire_collectives failing_collectives(int& calls) {
  return {.size = sizeof(gradwire_collectives),
          .context = &calls,
          .ranks = 2,
          .all_to_all = [](void* context, const gradwire_bytes* /*sent*/, const gradwire_bytes* /*received*/,
                           gradwire_stream /*stream*/) -> gradwire_status {
            ++*static_cast<int*>(context);
            return 42;
          }};
}

TEST(CTransport, BadArgumentsAreRefused) {
  int calls = 0;
  gradwire_collectives collectives = failing_collectives(calls);
  gradwire_transport* transport = nullptr;
  expect_refused(gradwire_transport_create(cpu, nullptr, 0, &transport), "collectives is null");
  expect_refused(gradwire_transport_create(cpu, &collectives, -1, &transport), "timeout");
  collectives.all_to_all = nullptr;
  expect_refused(gradwire_transport_create(cpu, &collectives, 0, &transport), "no all_to_all");
  collectives.rank = 2;
  expect_refused(gradwire_transport_create(cpu, &collectives, 0, &transport), "no rank 2 among 2");
  expect_refused(gradwire_transport_create_in_process(cpu, 0, 0, &transport), "rank");
  expect_refused(gradwire_transport_create_in_process(cpu, 3, 0, nullptr), "transports is null");
  EXPECT_EQ(transport, nullptr);
}

TEST(CTransport, NoCallbackBeginsAfterAFailureOrADetach) {
  for (const bool detached : {false, true}) {
    int calls = 0;
    const gradwire_collectives collectives = failing_collectives(calls);
    gradwire_transport* transport = nullptr;
    expect_ok(gradwire_transport_create(cpu, &collectives, 0, &transport));
    if (detached) gradwire_transport_detach(transport);
    for (int attempt = 0; attempt < 2; ++attempt) {
      gradwire_sharer* sharer = nullptr;
      EXPECT_EQ(gradwire_sharer_create(transport, tensors.data(), 2, nullptr, &sharer),
                GRADWIRE_ERROR_TRANSPORT);
      EXPECT_THAT(gradwire_last_error(), testing::HasSubstr(detached ? "detached" : "status 42"));
    }
    EXPECT_EQ(calls, detached ? 0 : 1);
    gradwire_transport_destroy(transport);
  }
}

}  // namespace
}  // namespace gradwire::test
