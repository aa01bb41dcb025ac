// Shaping's scales give each element noise of its own size, also when lines grow, fall or burst.

#include "share/balance.hpp"
#include "share/checkpoint/verified.hpp"
#include "share/shaping_rig.hpp"

namespace gradwire::test {
namespace {

/// Collective. For how many more steps the stored state counts a burst of each tensor's rows as recent.
std::vector<std::uint32_t> recent_bursts(SharerRig& rig) {
  const Snapshot index = verified_index(rig.sharer.state(rig.stream()));
  std::vector<std::uint32_t> steps(index.tensors.size());
  std::ranges::transform(index.tensors, steps.begin(),
                         [](const TensorSnapshot& tensor) { return tensor.shaping[1] >> 24; });
  return steps;
}

TEST_P(Shaping, QuietRowsColumnsAndBlocksGetNoiseOfTheirOwnSize) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t side = 192;
    using Quiet = bool (*)(std::int64_t, std::int64_t);
    const std::array<std::pair<TensorSpec, Quiet>, 3> cases{
        {{matrix("rows", side, side), [](std::int64_t row, std::int64_t) { return row % 3 != 0; }},
         {matrix("columns", side, side), [](std::int64_t, std::int64_t column) { return column % 3 != 0; }},
         {{"blocks", side * side},
          [](std::int64_t row, std::int64_t column) { return ((row * side) + column) / 4096 % 3 != 0; }}}};
    for (SharerOptions options : each_shaped_exchange(*transport)) {
      for (const auto& [tensor, quiet] : cases) {
        const auto error_of_quiet_part = [&, tensor = tensor, quiet = quiet](bool shaping) {
          options.shaping = shaping;
          SharerRig rig(transport, stream, {tensor}, options);
          Gradients source(Pattern::gaussian, *transport);
          for (int step = 0; step < 12; ++step) {
            static_cast<void>(
                rig.result_of(weighted(source.next(rig.size()), side, [&](auto row, auto column) {
                  return quiet(row, column) ? 1.0F : 1000.0F;
                })));
          }
          // This is what the sum of the results lacks, in steps of the mean gradient.
          const Floats owed = weighted(mean_over_ranks(*transport, rig.residuals(), stream), side, quiet);
          return norm(owed) / std::sqrt(2.0 * side * side / 3 / ranks());
        };
        EXPECT_LT(error_of_quiet_part(true), 1.7) << tensor.name << " by " << way_of(options);
        EXPECT_GT(error_of_quiet_part(false), 2) << tensor.name << " by " << way_of(options);
      }
    }
  });
}

TEST_P(Shaping, QuietLinesThatBecomeLoudCauseNoSpike) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t side = 128;
    struct Quiet {
      std::int64_t lines;
      float rows;
      float columns;
    };
    const SharerOptions options = each_shaped_exchange(*transport, {.track_dropped = true}).back();
    for (const Quiet quiet : {Quiet{64, 1e-3F, 1}, {64, 1, 1e-3F}, {64, 1e-5F, 1e-4F}, {1, 1e-3F, 1e-3F}}) {
      SCOPED_TRACE(testing::PrintToString(std::tuple(quiet.lines, quiet.rows, quiet.columns)));
      SharerRig rig(transport, stream, {matrix("w", side, side)}, options);
      Balance balance(*transport, rig);
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 20; ++step) {
        Floats values = weighted(source.next(rig.size()), side, [&](auto row, auto column) {
          return step >= 10
                     ? 1
                     : (row < quiet.lines ? quiet.rows : 1) * (column < quiet.lines ? quiet.columns : 1);
        });
        balance.average(values);
        EXPECT_LT(norm(values), 5 * side / std::sqrt(ranks())) << "step " << step;
      }
      balance.expect_balance();
    }
  });
}

TEST_P(Shaping, RareBurstsOfQuietLinesLeaveTheOthersTheirPrecision) {
  on_ranks([](Peer transport, Stream stream) {
    // As in an output layer, a token has a tiny gradient except in the rare steps in which it occurs.
    constexpr std::int64_t tokens = 2560;
    constexpr std::int64_t frequent = 64;
    constexpr std::int64_t width = 32;
    struct Bursts {
      const char* name;
      bool by_rows;
      bool (*come)(int step, int rank);
      bool underflows = false;
    };
    const SharerOptions options = each_shaped_exchange(*transport, {.bits = 8}).back();
    for (const Bursts bursts : {Bursts{"always", true, [](int, int) { return true; }},
                                {"in columns", false, [](int, int) { return true; }},
                                {"late", true, [](int step, int) { return step > 6; }},
                                {"now and then", true, [](int step, int) { return step % 3 == 0; }},
                                {"on one rank", true, [](int, int rank) { return rank == 0; }},
                                {"after zeros", true, [](int step, int) { return step > 4; }, true}}) {
      const std::int64_t columns = bursts.by_rows ? width : tokens;
      const auto by_token = [&](Floats values, auto factor) {
        return weighted(std::move(values), columns,
                        [&](auto row, auto column) { return factor(bursts.by_rows ? row : column); });
      };
      SharerRig rig(transport, stream, {matrix("w", tokens * width / columns, columns)}, options);
      Gradients source(Pattern::gaussian, *transport);
      int step = 0;
      const auto [result, mean] = last_of(*transport, rig, 16, [&] {
        const std::int64_t rare = frequent + (step * ranks()) + transport->rank();
        const bool occurs = bursts.come(step++, transport->rank());
        const float quiet = bursts.underflows && occurs ? 0 : 1e-6F;
        return by_token(source.next(rig.size()), [&](auto token) {
          return token < frequent || (occurs && token == rare) ? 1 : quiet;
        });
      });
      const auto is_frequent = [](auto token) { return token < frequent; };
      const Floats wanted = by_token(mean, is_frequent);
      EXPECT_LT(distance(by_token(result, is_frequent), wanted), 0.1 * norm(wanted)) << bursts.name;
    }
  });
}

TEST_P(Shaping, OneRanksBurstReachesAllIsUndoneResumedAndForgotten) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t block = 4096;
    const std::vector<TensorSpec> tensors{{"blocks", 4 * block}, matrix("rows", 256, 64)};
    for (const SharerOptions& options : each_shaped_exchange(*transport)) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, tensors, options);
      Gradients source(Pattern::gaussian, *transport);
      // The first quarter of each tensor is loud, and the second may have a burst.
      const auto next = [&](bool bursts) {
        return weighted(source.next(rig.size()), block, [&](auto quarter, auto /*column*/) {
          return quarter % 4 == 0 || (quarter % 4 == 1 && bursts && transport->rank() == 0) ? 1 : 1e-6F;
        });
      };
      for (int step = 0; step < 3; ++step) static_cast<void>(rig.result_of(next(false)));
      static_cast<void>(rig.result_of(next(true)));
      EXPECT_THAT(recent_bursts(rig), testing::Each(64));
      rig.sharer.applied(0, stream);
      EXPECT_THAT(recent_bursts(rig), testing::Each(0));

      static_cast<void>(rig.result_of(next(true)));
      SharerRig resumed(transport, stream, tensors, options);
      resumed.sharer.restore(std::array{std::span<const std::byte>(rig.sharer.state(stream))}, stream);
      const int steps = has_quick_steps(*transport) && ranks() == 3 ? 70 : 2;
      for (int step = 0; step < steps; ++step) {
        const Floats values = next(false);
        const Floats expected = rig.result_of(values);
        EXPECT_TRUE(same_bits(resumed.result_of(values), expected));
      }
      for (const std::uint32_t left : recent_bursts(resumed)) EXPECT_EQ(left == 0, steps > 64);
    }
  });
}

TEST_P(Shaping, LoudRowsThatChangeLeaveTheQuietOnesTheirPrecision) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t side = 128;
    struct Loud {
      const char* name;
      std::int64_t rows;
      float (*size)(int step);
      float quiet = 1e-3F;
      int steps = 17;
    };
    const SharerOptions options = each_shaped_exchange(*transport, {.bits = 8}).back();
    for (const Loud loud : {Loud{"stop", 16, [](int step) { return step < 6 ? 10.0F : 0; }, 1e-4F, 16},
                            {"fall", 16, [](int step) { return step < 6 ? 10.0F : 1; }},
                            {"flicker", 32, [](int step) { return step % 5 == 1 ? 300.0F : 10; }},
                            {"spike", 1, [](int step) { return step == 6 ? 1e3F : 1; }}}) {
      SharerRig rig(transport, stream, {matrix("w", side, side)}, options);
      Gradients source(Pattern::gaussian, *transport);
      const auto is_quiet = [](auto row, auto /*column*/) { return row >= side - 16; };
      int step = 0;
      const auto [result, mean] = last_of(*transport, rig, loud.steps, [&] {
        const float size = loud.size(step++);
        return weighted(source.next(rig.size()), side, [&](auto row, auto column) {
          return row < loud.rows ? size : (is_quiet(row, column) ? loud.quiet : 1);
        });
      });
      const Floats wanted = weighted(mean, side, is_quiet);
      EXPECT_LT(distance(weighted(result, side, is_quiet), wanted), 0.3 * norm(wanted)) << loud.name;
    }
  });
}

TEST_P(Shaping, ALoudElementOrBlockIsNotHeldBack) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t side = 128;
    for (const std::int64_t loud : {1, 64}) {
      SharerRig rig(transport, stream, {matrix("w", side, side)}, each_shaped_exchange(*transport).back());
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 20; ++step) {
        Floats values = source.next(rig.size());
        for (std::int64_t row = 0; row < loud; ++row) std::fill_n(&values[row * side], loud, 1e4F);
        static_cast<void>(rig.result_of(values));
      }
      EXPECT_LT(std::abs(mean_over_ranks(*transport, rig.residuals(), stream).front()), 3e4) << loud;
    }
  });
}

}  // namespace
}  // namespace gradwire::test
