// Shaping keeps what holds without it, and its directions and dead zones do their part.

#include "share/balance.hpp"
#include "share/shaping_rig.hpp"

namespace gradwire::test {
namespace {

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
    for (const double bits : {0.1, 0.25, 0.375, 1.0, 8.0}) {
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
