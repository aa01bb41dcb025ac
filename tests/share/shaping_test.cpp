// Shaping gives each element noise of its own size, and keeps what holds without it.

#include "share/balance.hpp"
#include "share/checkpoint/format.hpp"

namespace gradwire::test {
namespace {

TensorSpec matrix(std::string name, std::int64_t rows, std::int64_t columns, DType dtype = DType::float32) {
  return {std::move(name), rows * columns, dtype, {rows, columns}};
}

std::vector<SharerOptions> each_shaped_exchange(const Transport& transport,
                                                const SharerOptions& options = {}) {
  std::vector<SharerOptions> all = each_exchange(transport, options);
  std::erase_if(all, [](const SharerOptions& each) {
    return each.exchange == Exchange::dense || each.exchange == Exchange::reduce_scatter;
  });
  return all;
}

/// Multiplies each element of a matrix by factor(row, column).
template <class Factor>
Floats weighted(Floats values, std::int64_t columns, Factor factor) {
  for (std::int64_t index = 0; index < std::ssize(values); ++index)
    values[index] *= factor(index / columns, index % columns);
  return values;
}

/// Runs `steps` steps, and gives the last one's result and true mean.
template <class Next>
std::pair<Floats, Floats> last_of(Transport& transport, SharerRig& rig, int steps, Next next) {
  for (int step = 1; step < steps; ++step) static_cast<void>(rig.result_of(next()));
  const Floats values = next();
  return {rig.result_of(values), mean_over_ranks(transport, values, rig.stream())};
}

/// Collective. For how many more steps the stored state counts a burst of each tensor's rows as recent.
std::vector<std::uint32_t> recent_bursts(SharerRig& rig) {
  const std::vector<std::byte> state = rig.sharer.state(rig.stream());
  const auto read = [&](std::int64_t offset, std::span<std::byte> target) {
    std::copy_n(state.begin() + offset, target.size(), target.begin());
  };
  const Snapshot index = checkpoint::verify_file({"the state", std::ssize(state), read}).index;
  std::vector<std::uint32_t> steps(index.tensors.size());
  std::ranges::transform(index.tensors, steps.begin(),
                         [](const TensorSnapshot& tensor) { return tensor.shaping[1] >> 24; });
  return steps;
}

using Shaping = RanksTest;

TEST_P(Shaping, ConservesMatricesOfEveryFormAndSize) {
  on_ranks([](Peer transport, Stream stream) {
    const std::vector<TensorSpec> tensors{
        matrix("tiny", 130, 67),       matrix("huge", 67, 130),
        matrix("falls", 64, 128),      matrix("rises", 128, 64),
        matrix("vocabulary", 4203, 9), matrix("wide", 9, 4203),
        matrix("thin", 3, 3000),       {"filter", 64 * 9 * 9, DType::float32, {64, 9, 3, 3}}};
    const int steps = has_quick_steps(*transport) && ranks() == 3 ? 60 : 6;
    for (const SharerOptions& options : each_shaped_exchange(*transport, {.track_dropped = true})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, tensors, options);
      EXPECT_TRUE(rig.sharer.route().shaped);
      Balance balance(*transport, rig);
      Gradients source(Pattern::heavy_tailed, *transport);
      Floats gradients;
      for (int step = 0; step < steps; ++step) {
        const std::array scales{1e-25F, 1e25F, step < 3 ? 1e3F : 1, step < 3 ? 1e-3F : 1, 1.0F, 1.0F,
                                1.0F,   1.0F};
        gradients = source.next(rig.size());
        for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
          for (float& value : rig.part(gradients, tensor)) value *= scales[tensor];
        }
        Floats values = gradients;
        balance.average(values);
      }
      balance.expect_balance();
      EXPECT_EQ(norm(rig.dropped()), 0);
      // An encoder that sends nothing also obeys the law.
      const Floats owed = rig.residuals();
      for (std::size_t tensor = 0; steps > 40 && tensor < tensors.size(); ++tensor) {
        EXPECT_LE(norm(rig.part(owed, tensor)), 3 * norm(rig.part(gradients, tensor)))
            << tensors[tensor].name;
      }
    }
  });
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
    };
    const SharerOptions options = each_shaped_exchange(*transport, {.bits = 8}).back();
    for (const Loud loud : {Loud{"stop", 16, [](int step) { return step < 6 ? 10.0F : 0; }},
                            {"fall", 16, [](int step) { return step < 6 ? 10.0F : 1; }},
                            {"flicker", 32, [](int step) { return step % 5 == 1 ? 300.0F : 10; }},
                            {"spike", 1, [](int step) { return step == 6 ? 1e3F : 1; }}}) {
      SharerRig rig(transport, stream, {matrix("w", side, side)}, options);
      Gradients source(Pattern::gaussian, *transport);
      const auto is_quiet = [](auto row, auto /*column*/) { return row >= side - 16; };
      int step = 0;
      const auto [result, mean] = last_of(*transport, rig, 17, [&] {
        const float size = loud.size(step++);
        return weighted(source.next(rig.size()), side, [&](auto row, auto column) {
          return row < loud.rows ? size : (is_quiet(row, column) ? 1e-3F : 1);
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

TEST_P(Shaping, AGradientOfLowRankArrivesWithLittleError) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t rows = 200;
    constexpr std::int64_t columns = 300;
    for (SharerOptions options : each_shaped_exchange(*transport)) {
      const auto error = [&](bool shaping) {
        options.shaping = shaping;
        SharerRig rig(transport, stream, {matrix("w", rows, columns)}, options);
        Gradients source(Pattern::gaussian, *transport);
        // Every row is a new mix of two waves.
        const auto [result, mean] = last_of(*transport, rig, 12, [&] {
          const Floats mix = source.next(2 * rows);
          return weighted(Floats(rig.size(), 1), columns, [&](auto row, auto column) {
            const auto angle = static_cast<float>(column);
            return (mix[2 * row] * std::sin(angle)) + (mix[(2 * row) + 1] * std::cos(angle));
          });
        });
        return distance(result, mean) / norm(mean);
      };
      EXPECT_LT(error(true), 0.4 * error(false)) << way_of(options);
    }
  });
}

TEST_P(Shaping, ElementsWithoutAGradientStayExactlyZero) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t columns = 90;
    const auto frozen = [](std::int64_t row, std::int64_t column) {
      return row == 5 || column == 70 || (row * column) % 7 == 1;
    };
    for (const SharerOptions& options : each_shaped_exchange(*transport)) {
      SharerRig rig(transport, stream, {matrix("w", 100, columns)}, options);
      Gradients source(Pattern::gaussian, *transport);
      for (int step = 0; step < 8; ++step) {
        const Floats result = rig.result_of(weighted(source.next(rig.size()), columns, std::not_fn(frozen)));
        EXPECT_GT(norm(result), 0);
        EXPECT_EQ(norm(weighted(result, columns, frozen)), 0) << way_of(options) << ", step " << step;
      }
    }
  });
}

TEST_P(Shaping, SixteenBitGradientsLoseOnlyTheRoundingOfTheirResults) {
  on_ranks([](Peer transport, Stream stream) {
    const std::vector<TensorSpec> tensors{
        matrix("half", 70, 130, DType::float16), matrix("brain", 130, 70, DType::bfloat16),
        matrix("near the limit", 70, 132, DType::float16), matrix("wide", 9, 4200, DType::float16)};
    const std::array precisions{0x1p-11, 0x1p-8, 0x1p-11, 0x1p-11};
    for (const SharerOptions& options : each_shaped_exchange(*transport)) {
      SharerRig rig(transport, stream, tensors, options);
      Gradients source(Pattern::gaussian, *transport);
      std::vector<double> missing(rig.size());
      std::vector<double> squares(rig.size());
      for (int step = 0; step < 6; ++step) {
        Floats values = weighted(source.next(rig.size()), 130,
                                 [](auto row, auto) { return row % 2 == 0 ? 1.0F : 0.01F; });
        for (float& value : rig.part(values, 2)) value *= 50'000;
        rig.put(values);
        rig.get(values);
        const Floats result = rig.result_of(values);
        EXPECT_TRUE(same_on_all_ranks(*transport, result));
        for (std::size_t index = 0; index < missing.size(); ++index) {
          missing[index] += double{values[index]} - result[index];
          squares[index] += double{result[index]} * result[index];
        }
      }
      std::ranges::transform(missing, rig.residuals(), missing.begin(), std::minus{});
      const Floats lost = mean_over_ranks(*transport, missing, stream);
      for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
        const std::span part = rig.part(squares, tensor);
        EXPECT_LE(norm(rig.part(lost, tensor)),
                  precisions[tensor] * std::sqrt(std::reduce(part.begin(), part.end())))
            << tensors[tensor].name << " by " << way_of(options);
      }
    }
  });
}

TEST_P(Shaping, AStepThatOneRankUndoesIsAnErrorAndNoWrongResult) {
  if (ranks() == 1) GTEST_SKIP() << "it needs a peer";
  on_ranks([](Peer transport, Stream stream) {
    for (const Exchange exchange : {Exchange::gather, Exchange::sharded}) {
      SharerRig rig(transport, stream, {matrix("v", 70, 70), matrix("w", 70, 70)}, {.exchange = exchange});
      Gradients source(Pattern::gaussian, *transport);
      static_cast<void>(rig.result_of(source.next(rig.size())));
      const Buffer factors = upload(transport->rank() == 1 ? Floats{0, 1} : Floats{1, 0}, device());
      rig.sharer.applied(factors.view(), stream);
      EXPECT_THAT([&] { return rig.result_of(source.next(rig.size())); },
                  fails_with(ErrorCode::mismatch, "only one of them undid a step"));
      EXPECT_EQ(count_nan(download(rig.buffer.view(), stream)), rig.size());
    }
  });
}

TEST_P(Shaping, HealthIsWhatAPlainSumGives) {
  on_ranks([](Peer transport, Stream stream) {
    constexpr std::int64_t rows = 60;
    constexpr std::int64_t columns = 100;
    constexpr float loss_scale = 64;
    const Buffer scale = upload(Floats{loss_scale}, device());
    for (const SharerOptions& options : each_shaped_exchange(*transport, {.loss_scale = scale.view()})) {
      SCOPED_TRACE(way_of(options));
      SharerRig rig(transport, stream, {matrix("w", rows, columns), {"b", 10}, {"none", 0}}, options);
      EXPECT_EQ(rig.sharer.health(stream).total.residual_steps, 0);
      Gradients source(Pattern::gaussian, *transport);
      std::vector<double> in(rows);
      std::vector<double> out(rows);
      double weight = 0;
      Floats values;
      for (int step = 0; step < 5; ++step) {
        values = source.next(rig.size(), loss_scale * static_cast<float>(step + 1));
        const Floats result = rig.result_of(values);
        for (std::int64_t row = 0; row < rows; ++row) {
          const auto energy = [&](const Floats& all) {
            return std::pow(norm(std::span(all).subspan(row * columns, columns)) / loss_scale, 2);
          };
          in[row] += (energy(values) - in[row]) / 16;
          out[row] += (energy(result) - out[row]) / 16;
        }
        weight += (1 - weight) / 16;
      }
      EXPECT_EQ(count_nan(rig.result_of(Floats(rig.size(), NAN))), rig.size());

      std::ranges::transform(out, in, out.begin(), std::divides{});
      std::ranges::sort(out, std::greater{});
      const Floats owed = rig.residuals();
      const Health health = rig.sharer.health(stream);
      const auto expect_close = [](double found, double wanted) {
        EXPECT_NEAR(found, wanted, 1e-4 * wanted);
      };
      expect_close(health.tensors[0].worst_rows, out[rows / 20]);
      expect_close(health.tensors[0].residual_steps,
                   norm(rig.part(owed, 0)) / std::sqrt(std::reduce(in.begin(), in.end()) / weight));
      expect_close(health.tensors[1].gradient_norm, norm(rig.part(values, 1)) / loss_scale);
      expect_close(health.total.gradient_norm, norm(values) / loss_scale);
      EXPECT_EQ(health.total.worst_rows,
                std::max(health.tensors[0].worst_rows, health.tensors[1].worst_rows));
      EXPECT_EQ(health.tensors[2].gradient_norm, 0);

      rig.sharer.set_bits(dense_bits, std::array<std::string, 1>{"w"}, stream);
      const Health exempt = rig.sharer.health(stream);
      EXPECT_EQ(exempt.tensors[0].gradient_norm, 0);
      expect_close(exempt.total.gradient_norm, norm(rig.part(values, 1)) / loss_scale);
      rig.sharer.set_bits(dense_bits, stream);
      EXPECT_THAT([&] { return rig.sharer.health(stream); },
                  fails_with(ErrorCode::invalid_argument, "not shaped"));
    }
  });
}

TEST_P(Shaping, BadShapesAreRefusedOnAllRanks) {
  on_ranks([](Peer transport, Stream /*stream*/) {
    const auto sharer_with = [&](const std::vector<std::int64_t>& shape) {
      const bool odd = transport->rank() == ranks() - 1;
      return Sharer(transport,
                    {{"w", 6000, DType::float32, odd ? shape : std::vector<std::int64_t>{60, 100}}});
    };
    EXPECT_THAT([&] { return sharer_with({60, 101}); },
                fails_with(ErrorCode::invalid_argument, "6000 elements, but the shape 60x101"));
    EXPECT_THAT([&] { return sharer_with({-60, -100}); },
                fails_with(ErrorCode::invalid_argument, "the size -60"));
    if (ranks() > 1) {
      EXPECT_THAT([&] { return sharer_with({100, 60}); }, fails_with(ErrorCode::mismatch, "of shape 100x60"));
    }
  });
}

GRADWIRE_ON_ALL_TRANSPORTS_AND_NODES(Shaping);

TEST_P(Shaping, BucketsThatShareScratchGiveTheBitsOfOneBucket) {
  on_ranks([](Peer transport, Stream stream) {
    const std::vector<TensorSpec> tensors{matrix("a", 40, 600), matrix("b", 600, 40), matrix("c", 40, 600)};
    SharerRig whole(transport, stream, tensors, {.exchange = Exchange::gather});
    SharerRig apart(transport, stream, tensors, {.exchange = Exchange::gather});
    apart.group({{0}, {1}, {2}});
    Gradients source(Pattern::heavy_tailed, *transport);
    for (int step = 0; step < 3; ++step) {
      const Floats values = source.next(whole.size());
      const Floats expected = whole.result_of(values);
      EXPECT_TRUE(same_bits(apart.result_of(values), expected));
    }
  });
}

TEST(ShapingOnThreads, TheDeadZonesOfALargeMatrixNarrowAndAResumeKeepsTheirAge) {
  const std::shared_ptr<Transport> transport = in_process_transports(1).front();
  const std::vector<TensorSpec> tensors{matrix("w", 320, 384)};
  SharerRig original(transport, nullptr, tensors, {.exchange = Exchange::gather});
  SharerRig resumed(transport, nullptr, tensors, {.exchange = Exchange::gather});
  Gradients source(Pattern::gaussian, *transport);
  std::vector<double> energies;
  for (int step = 0; step < 132; ++step) {
    if (step == 126) resumed.sharer.restore(std::array{std::span<const std::byte>(original.sharer.state())});
    const Floats values = source.next(original.size());
    const Floats result = original.result_of(values);
    energies.push_back(norm(result) / norm(values));
    if (step >= 126) {
      EXPECT_TRUE(same_bits(resumed.result_of(values), result));
    }
  }
  // A narrower zone holds less back, and adds more noise.
  EXPECT_GT(energies.back(), 1.05 * energies[20]);
}

TEST(ShapingOnThreads, ElementsWhoseGradientStopsBecomeZeroAgain) {
  run_threads(in_process_transports(3, {Device::cpu(), test_timeout}), [](Peer transport, Stream stream) {
    constexpr std::int64_t columns = 90;
    const auto pruned = [](std::int64_t row, std::int64_t column) {
      return row < 8 || (row + column) % 5 == 0;
    };
    SharerRig rig(transport, stream, {matrix("w", 100, columns)}, {.exchange = Exchange::gather});
    Gradients source(Pattern::gaussian, *transport);
    int step = 0;
    const Floats result = last_of(*transport, rig, 800, [&] {
                            const Floats values = source.next(rig.size());
                            return ++step < 20 ? values : weighted(values, columns, std::not_fn(pruned));
                          }).first;
    const Floats left = weighted(result, columns, pruned);
    EXPECT_LT(std::ranges::count_if(left, [](float value) { return value != 0; }), rig.size() / 100);
  });
}

TEST(ShapingOnThreads, RanksOfOneNodeThatUndoDifferentStepsGetAnError) {
  run_threads(in_process_transports(4, {Device::cpu(), test_timeout}), [](Peer transport, Stream stream) {
    SharerRig rig(transport, stream, {matrix("w", 70, 70)}, each_shaped_exchange(*transport).front());
    static_cast<void>(rig.result_of(Floats(rig.size(), 1)));
    if (transport->rank() % 2 == 1) rig.sharer.roll_back(stream);
    EXPECT_THAT([&] { return rig.result_of(Floats(rig.size(), 1)); },
                fails_with(ErrorCode::mismatch, "another bucket or step"));
  });
}

TEST(ShapedRoutes, KeepToTheBudget) {
  const std::vector<TensorSpec> tensors{matrix("embedding", 50'257, 768),
                                        matrix("square", 768, 768),
                                        matrix("wide", 768, 3072),
                                        {"flat", 1 << 22}};
  for (const TensorSpec& tensor : tensors) {
    for (const double bits : {0.1, 0.25, 1.0, 8.0}) {
      const Route route =
          plan_route({&tensor, 1}, std::array{0, 1}, {.bits = bits, .exchange = Exchange::gather});
      EXPECT_TRUE(route.shaped);
      EXPECT_THAT(8.0 * static_cast<double>(route.bytes_sent) / static_cast<double>(tensor.elements),
                  testing::AllOf(testing::Le(bits), testing::Ge(0.99 * bits)))
          << tensor.name << " at " << bits;
    }
  }
}

TEST(ShapedRoutes, NeedTheDefaultWayOfRounding) {
  const std::vector<SharerOptions> others{{.bits = 0.09},
                                          {.exchange = Exchange::dense},
                                          {.exchange = Exchange::reduce_scatter},
                                          {.guard = true},
                                          {.rounding = Rounding::toward_zero},
                                          {.decay = 0.9},
                                          {.step_size = 1},
                                          {.rollback = false},
                                          {.shaping = false}};
  for (const SharerOptions& options : others) {
    Sharer sharer(in_process_transports(1).front(), {matrix("w", 100, 100)}, options);
    EXPECT_FALSE(plan_route(std::array{matrix("w", 1000, 1000)}, std::array{0, 1}, options).shaped);
    EXPECT_THAT([&] { return sharer.health(); }, fails_with(ErrorCode::invalid_argument, "not shaped"));
  }
}

}  // namespace
}  // namespace gradwire::test
