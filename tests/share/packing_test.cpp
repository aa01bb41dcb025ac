// Residuals in 16 bits: the format alone, and a Sharer that keeps them so.

#include <random>

#include "memory/records.hpp"
#include "share/packing/residuals.hpp"
#include "share/sharer_rig.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

/// Two chunks and a part of a tile.
constexpr std::int64_t length = (2 * 8192) + 1056;

Floats normal(unsigned seed, float scale = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> gaussian;
  Floats values(length);
  for (float& value : values) value = scale * gaussian(random);
  return values;
}

/// The second of two tensors.
class Packed {
 public:
  Packed(Device device, Stream stream)
      : stream_(stream), residuals_(device, lengths, true, 1), values_(device, DType::float32, length) {
    residuals_.make();
  }

  void put(const Floats& values) {
    copy(view_of(values), values_.view(), stream_);
    residuals_.pack(residuals_.only(1), values_.view().as<float>(), stream_);
  }

  Floats get() {
    residuals_.unpack(residuals_.only(1), values_.view().as<float>(), stream_);
    return download(values_.view(), stream_);
  }

  Floats round_trip(const Floats& values) {
    put(values);
    return get();
  }

  Floats after(const ResultUse& use) {
    const Buffer uses = place_records(std::vector{ResultUse{}, use}, values_.view().device);
    residuals_.blend(records_in<ResultUse>(uses), stream_);
    return get();
  }

 private:
  static constexpr std::array<std::int64_t, 2> lengths{64, length};

  Stream stream_;
  packing::Residuals residuals_;
  Buffer values_;
};

using Packing = DeviceTest;

TEST_P(Packing, RoundsLittleAtAnySizeAndOnlyOnce) {
  Packed packed(device(), stream());
  EXPECT_TRUE(same_bits(packed.get(), Floats(length)));
  for (const float scale : {0x1p-96F, 1e-9F, 1.0F, 1.5F, 2.0F, 3.0F, 0x1p124F}) {
    const Floats values = normal(1, scale);
    const Floats kept = packed.round_trip(values);
    EXPECT_LT(distance(kept, values), 6e-5 * norm(values)) << scale;
    EXPECT_TRUE(same_bits(packed.round_trip(kept), kept)) << scale;
  }
}

TEST_P(Packing, AValueThatRoundsAcrossAUnitIsPackedAgainAsItIs) {
  Packed packed(device(), stream());
  for (const float largest : {std::nextafter(1.0F, 0.0F), 1.0F, 1.00001F, 0x1.fffffep127F}) {
    Floats values = normal(2, 0.1F);
    values[5] = -largest;
    const Floats kept = packed.round_trip(values);
    EXPECT_NEAR(kept[5] / values[5], 1, 7e-5);
    EXPECT_TRUE(same_bits(packed.round_trip(kept), kept)) << largest;
  }
}

TEST_P(Packing, QuietColumnsKeepTheirValuesAndZerosStayExact) {
  Floats values = normal(3);
  for (std::size_t index = 0; index < values.size(); ++index)
    values[index] *= std::array{1.0F, 1e-5F, 0.0F}[index % 3];
  const Floats kept = Packed(device(), stream()).round_trip(values);
  Floats quiet;
  Floats quiet_kept;
  for (std::size_t index = 1; index + 1 < values.size(); index += 3) {
    quiet.push_back(values[index]);
    quiet_kept.push_back(kept[index]);
    EXPECT_EQ(kept[index + 1], 0);
  }
  EXPECT_LT(distance(quiet_kept, quiet), 0.02 * norm(quiet));
}

TEST_P(Packing, SavesUndoesAndBlendsAsTwoPlainArraysDo) {
  Packed packed(device(), stream());
  Floats now(length);
  Floats before(length);
  std::mt19937 random(4);
  const auto toss = [&] { return random() % 2 == 0; };
  for (unsigned round = 0; round < 40; ++round) {
    if (toss()) packed.put(now = normal(round, toss() ? 1 : 8));
    const ResultUse use{.swaps = toss(), .next = toss() ? Blend{} : Blend{0.25F, 0.75F}, .saves = toss()};
    for (std::size_t index = 0; index < now.size(); ++index) use.apply(now[index], before[index]);
    ASSERT_LE(distance(packed.after(use), now), 2e-4 * norm(now)) << "round " << round;
  }
}

GRADWIRE_ON_ALL_DEVICES(Packing);

std::vector<SharerOptions> packing_exchanges(const Transport& transport, SharerOptions options = {}) {
  options.pack_residuals = true;
  std::vector<SharerOptions> all = each_exchange(transport, options);
  std::erase_if(all, [](const SharerOptions& each) { return each.exchange == Exchange::dense; });
  return all;
}

/// Steps beside the true means. Each of them is used at a factor that becomes the usual one, or not at all.
class Ledger {
 public:
  Ledger(Peer transport, Stream stream, const SharerOptions& options)
      : rig(transport, stream, model(transport->ranks()), options),
        transport_(transport),
        source_(Pattern::heavy_tailed, *transport),
        given_(rig.size()),
        missing_(rig.size()) {
    rig.group(three_buckets());
  }

  Floats step(float factor = 1, bool spoiled = false) {
    Floats values = source_.next(rig.size());
    if (spoiled && transport_->rank() == 0) values[7] = NAN;
    const Floats result = rig.result_of(values);
    if (spoiled) return result;
    rig.sharer.applied(factor, rig.stream());
    for (std::size_t index = 0; index < values.size(); ++index) {
      given_[index] += factor * values[index];
      missing_[index] += factor * values[index];
    }
    take(result, factor);
    return result;
  }

  /// Enters a result as used.
  void take(const Floats& result, float factor) {
    const bool scattered = rig.sharer.route().exchange == Exchange::reduce_scatter;
    const double weight = double{factor} * (scattered ? transport_->ranks() : 1);
    for (std::size_t tensor = 0; tensor < rig.tensors.size(); ++tensor) {
      const std::span missing = rig.own_part(missing_, tensor);
      for (std::size_t at = 0; at < missing.size(); ++at)
        missing[at] -= weight * rig.own_part(result, tensor)[at];
    }
  }

  /// Collective. The last factor must have been 1.
  void expect_law() {
    rig.sharer.synchronize(rig.stream());
    const Floats owed = rig.residuals();
    std::vector<double> lost = missing_;
    for (std::size_t index = 0; index < lost.size(); ++index) lost[index] -= owed[index];
    EXPECT_LT(norm(mean_over_ranks(*transport_, lost, rig.stream())),
              1e-4 * norm(mean_over_ranks(*transport_, given_, rig.stream())));
    EXPECT_NEAR(rig.sharer.stats(rig.stream()).codec.residual_norm, norm(owed), 1e-6 * norm(owed));
  }

  SharerRig rig;

 private:
  Peer transport_;
  Gradients source_;
  std::vector<double> given_;
  std::vector<double> missing_;
};

using PackedSharers = RanksTest;

TEST_P(PackedSharers, ConserveThroughClipsUndoingAndChangesOfBudget) {
  on_ranks([](Peer transport, Stream stream) {
    for (const SharerOptions& options : packing_exchanges(*transport)) {
      SCOPED_TRACE(way_of(options));
      Ledger ledger(transport, stream, options);
      for (const float factor : {1.0F, 0.5F, 0.0F, 0.01F}) ledger.step(factor);
      ledger.step(0, true);
      const Floats result = ledger.step();
      ledger.expect_law();
      if (options.exchange == Exchange::reduce_scatter) continue;

      const Buffer unused = upload(result, device());
      for (std::size_t tensor = 0; tensor < ledger.rig.tensors.size(); ++tensor) {
        const TensorSpec& spec = ledger.rig.tensors[tensor];
        ledger.rig.sharer.give_back(spec.name,
                                    unused.view().slice(ledger.rig.start_of(tensor), spec.elements), stream);
      }
      ledger.take(result, -1);
      ledger.expect_law();
      ledger.rig.sharer.set_bits(dense_bits, stream);
      for (const float factor : {0.5F, 1.0F, 1.0F, 1.0F, 0.5F, 1.0F}) ledger.step(factor);
      EXPECT_TRUE(ledger.rig.sharer.budget().resting);
      ledger.rig.sharer.set_bits(1, stream);
      for (int step = 0; step < (has_quick_steps(*transport) ? 30 : 1); ++step) ledger.step();
      ledger.expect_law();
    }
  });
}

TEST_P(PackedSharers, GiveTheSameBitsInAnyBucketsAndAfterAResume) {
  on_ranks([](Peer transport, Stream stream) {
    for (SharerOptions options : packing_exchanges(*transport)) {
      SCOPED_TRACE(way_of(options));
      options.rollback = options.exchange != Exchange::reduce_scatter;
      Ledger first(transport, stream, options);
      for (int step = 0; step < 3; ++step)
        static_cast<void>(
            first.rig.result_of(Gradients(Pattern::gaussian, *transport).next(first.rig.size())));
      if (options.rollback) first.rig.sharer.applied(1.0F, stream);
      const std::vector<std::byte> state = first.rig.sharer.state(stream);

      options.track_dropped = true;
      SharerRig second(transport, stream, model(ranks()), options);
      if (options.exchange == Exchange::two_level) second.group(three_buckets());
      const std::array states{std::span(state)};
      EXPECT_TRUE(second.sharer.restore(states, stream).exact);
      EXPECT_TRUE(same_bits(second.residuals(), first.rig.residuals()));
      Gradients source(Pattern::heavy_tailed, *transport);
      for (int step = 0; step < 2; ++step) {
        const Floats values = source.next(second.size());
        EXPECT_TRUE(same_bits(second.result_of(values), first.rig.result_of(values)));
      }
    }
  });
}

TEST_P(PackedSharers, OpenAStateThatWasNotPacked) {
  on_ranks([](Peer transport, Stream stream) {
    SharerOptions options = each_exchange(*transport).front();
    Ledger plain(transport, stream, options);
    plain.step();
    const std::vector<std::byte> state = plain.rig.sharer.state(stream);
    options.pack_residuals = true;
    SharerRig packed(transport, stream, model(ranks()), options);
    const std::array states{std::span(state)};
    packed.sharer.restore(states, stream);
    const Floats owed = plain.rig.residuals();
    EXPECT_LT(distance(packed.residuals(), owed), 1e-4 * norm(owed));
  });
}

INSTANTIATE_TEST_SUITE_P(On, PackedSharers, testing::ValuesIn(setups_of({3, 4})),
                         testing::PrintToStringParamName());

TEST(PackedMemory, IsHalfOfTheResidualsButForOneBucket) {
  if (heap_bytes() == 0) GTEST_SKIP() << "a sanitizer has replaced malloc";
  constexpr std::size_t buckets = 16;
  constexpr std::int64_t elements = 1 << 18;
  const auto bytes_each = [&](bool packs) {
    std::vector<TensorSpec> tensors(buckets);
    for (std::size_t index = 0; index < buckets; ++index) tensors[index] = {std::to_string(index), elements};
    const std::int64_t before = heap_bytes();
    Sharer sharer(in_process_transports(1, {Device::cpu()}).front(), tensors,
                  {.exchange = Exchange::gather, .threads = 1, .pack_residuals = packs});
    std::vector<Bucket> made;
    made.reserve(buckets);
    for (std::size_t index = 0; index < buckets; ++index) made.push_back(sharer.bucket({&index, 1}));
    return static_cast<double>(heap_bytes() - before) / (buckets * elements);
  };
  EXPECT_NEAR(bytes_each(false) - bytes_each(true), 4 - (4.0 / buckets), 0.1);
}

}  // namespace
}  // namespace gradwire::test
