#include "gradwire/codec.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <thread>

#include "capi/arguments.hpp"
#include "capi/checks.hpp"
#include "core/floats.hpp"
#include "support/devices.hpp"
#include "support/heap_counter.hpp"

namespace gradwire::test {
namespace {

using Handle = std::unique_ptr<gradwire_codec, decltype(&gradwire_codec_destroy)>;

constexpr std::int64_t elements = 50'000;
constexpr std::array<gradwire_tensor_spec, 2> tensors{
    {{"weight", elements, GRADWIRE_FLOAT32}, {"embedding", elements, GRADWIRE_BFLOAT16}}};

Handle create(Device device, const gradwire_codec_options* options) {
  gradwire_codec* codec = nullptr;
  const gradwire_device place{device.is_cuda() ? GRADWIRE_CUDA : GRADWIRE_CPU, device.index};
  expect_ok(gradwire_codec_create(place, tensors.data(), 2, options, &codec));
  return {codec, gradwire_codec_destroy};
}

std::int64_t message_bytes(const Handle& codec) {
  std::int64_t bytes = 0;
  expect_ok(gradwire_codec_get_message_bytes(codec.get(), &bytes));
  return bytes;
}

/// Gaussian values for the two tensors, with their views in both languages.
struct Pair {
  Pair(Device device, unsigned seed, float scale) {
    std::mt19937 engine(seed);
    std::normal_distribution<float> normal(0, scale);
    std::vector<float> wide(elements);
    std::vector<BFloat16> brain(elements);
    std::ranges::generate(wide, [&] { return normal(engine); });
    std::ranges::generate(brain, [&] { return narrow<BFloat16>(normal(engine)); });
    buffers = {upload(wide, device), upload(brain, device)};
    views = {buffers[0].view(), buffers[1].view()};
    c_views = {{{views[0].data, elements, GRADWIRE_FLOAT32}, {views[1].data, elements, GRADWIRE_BFLOAT16}}};
  }

  std::array<Buffer, 2> buffers;
  std::array<View, 2> views;
  std::array<gradwire_view, 2> c_views{};
};

class CCodec : public DeviceTest {
 protected:
  [[nodiscard]] std::vector<std::uint8_t> bytes_of(ConstView view) const {
    return download<std::uint8_t>(view.as_bytes(), stream());
  }
};

TEST_P(CCodec, GivesWhatTheCppCodecGives) {
  for (const bool guard : {true, false}) {
    const gradwire_codec_options options{.size = sizeof options, .bits = 0.7, .guard = guard ? 1 : 0};
    const Handle codec = create(device(), &options);
    Codec twin(device(), {{"weight", elements}, {"embedding", elements, DType::bfloat16}},
               {.bits = 0.7, .guard = guard});
    const std::int64_t bytes = message_bytes(codec);
    ASSERT_EQ(bytes, twin.message_bytes());
    const Buffer message = Buffer::zeros(device(), DType::uint8, bytes);
    const Buffer twin_message = Buffer::zeros(device(), DType::uint8, bytes);
    const Pair results(device(), 0, 1);
    const Pair twin_results(device(), 0, 2);

    for (unsigned step = 0; step < 20; ++step) {
      const Pair gradients(device(), step, step == 5 ? 1e4F : 1);  // The spike wakes the guard.
      void* data = message.view().data;
      expect_ok(gradwire_codec_encode(codec.get(), gradients.c_views.data(), 2, data, bytes, stream()));
      expect_ok(gradwire_codec_decode(codec.get(), data, bytes, results.c_views.data(), 2, 0.5F, stream()));
      twin.encode(std::array<ConstView, 2>{gradients.views[0], gradients.views[1]}, twin_message.view(),
                  stream());
      twin.decode(twin_message.view(), twin_results.views, 0.5F, stream());
      ASSERT_EQ(bytes_of(message.view()), bytes_of(twin_message.view()));
      ASSERT_EQ(bytes_of(results.views[0]), bytes_of(twin_results.views[0]));
      ASSERT_EQ(bytes_of(results.views[1]), bytes_of(twin_results.views[1]));
    }

    gradwire_codec_stats stats{.size = sizeof stats};
    expect_ok(gradwire_codec_get_stats(codec.get(), &stats, stream()));
    const CodecStats wanted = twin.stats(stream());
    EXPECT_EQ(stats.guard_clips > 0, guard);
    EXPECT_THAT(stats,
                testing::FieldsAre(sizeof stats, 20, 0, wanted.deferred_tiles, wanted.guard_clips,
                                   wanted.density, wanted.slot_fill,
                                   testing::DoubleNear(wanted.dropped_norm, 1e-6 * wanted.dropped_norm),
                                   testing::DoubleNear(wanted.residual_norm, 1e-6 * wanted.residual_norm)));
  }
}

TEST_P(CCodec, AWarmStepAllocatesNothing) {
  const Handle codec = create(device(), nullptr);
  const std::int64_t bytes = message_bytes(codec);
  const Buffer message(device(), DType::uint8, bytes);
  const Pair pair(device(), 1, 1);
  const auto step = [&] {
    void* data = message.view().data;
    expect_ok(gradwire_codec_encode(codec.get(), pair.c_views.data(), 2, data, bytes, stream()));
    expect_ok(gradwire_codec_decode(codec.get(), data, bytes, pair.c_views.data(), 2, 1, stream()));
  };
  step();
  const std::int64_t before = heap_allocations();
  step();
  EXPECT_EQ(heap_allocations(), before);
  synchronize(device(), stream());
}

TEST_P(CCodec, MessagesOfDifferentStepsAreAMismatch) {
  const Handle codec = create(device(), nullptr);
  const std::int64_t bytes = message_bytes(codec);
  const Buffer messages(device(), DType::uint8, 2 * bytes);
  const Pair pair(device(), 1, 1);
  for (const std::int64_t offset : {std::int64_t{0}, bytes}) {
    void* data = messages.view().slice(offset, bytes).data;
    expect_ok(gradwire_codec_encode(codec.get(), pair.c_views.data(), 2, data, bytes, stream()));
  }
  gradwire_status status = gradwire_codec_decode(codec.get(), messages.view().data, 2 * bytes,
                                                 pair.c_views.data(), 2, 1, stream());
  EXPECT_TRUE(std::isnan(download(pair.views[0], stream()).front()));
  gradwire_codec_stats stats{.size = sizeof stats};
  if (device().is_cuda()) status = gradwire_codec_get_stats(codec.get(), &stats, stream());
  EXPECT_EQ(status, GRADWIRE_ERROR_MISMATCH);
  EXPECT_THAT(gradwire_last_error(), testing::HasSubstr("step"));
}

TEST_P(CCodec, ABadStepIsRefusedAndChangesNothing) {
  const Handle handle = create(device(), nullptr);
  gradwire_codec* codec = handle.get();
  const std::int64_t bytes = message_bytes(handle);
  const Buffer message(device(), DType::uint8, bytes);
  void* data = message.view().data;
  const Pair pair(device(), 1, 1);
  const gradwire_view* views = pair.c_views.data();
  const auto encode_with_last = [&](gradwire_view last) {
    return gradwire_codec_encode(codec, std::array{views[0], last}.data(), 2, data, bytes, stream());
  };

  expect_refused(gradwire_codec_encode(nullptr, views, 2, data, bytes, stream()), "codec is null");
  expect_refused(gradwire_codec_encode(codec, nullptr, 2, data, bytes, stream()), "gradients is null");
  expect_refused(gradwire_codec_encode(codec, views, 3, data, bytes, stream()), "3 gradients for 2");
  expect_refused(gradwire_codec_encode(codec, views, 2, nullptr, bytes, stream()), "message is null");
  expect_refused(gradwire_codec_encode(codec, views, 2, data, 16, stream()), "16");
  expect_refused(encode_with_last({nullptr, elements, GRADWIRE_BFLOAT16}), "null data");
  expect_refused(encode_with_last({views[1].data, 7, GRADWIRE_BFLOAT16}), "embedding");
  expect_refused(encode_with_last({views[1].data, elements, 258}), "element type 258");
  expect_refused(gradwire_codec_decode(codec, data, bytes, views, -1, 1, stream()), "-1 results");
  expect_refused(gradwire_codec_decode(codec, data, -bytes, views, 2, 1, stream()), "negative length");
  expect_refused(gradwire_codec_get_message_bytes(codec, nullptr), "bytes is null");

  gradwire_codec_stats stats{.size = sizeof stats};
  expect_ok(gradwire_codec_get_stats(codec, &stats, stream()));
  EXPECT_EQ(stats.steps, 0);
  EXPECT_EQ(stats.residual_norm, 0);
}

GRADWIRE_ON_ALL_DEVICES(CCodec);

TEST(CInterface, AFailedCreationGivesNullAndTheCause) {
  const Handle other = create(Device::cpu(), nullptr);
  gradwire_codec* codec = other.get();
  const gradwire_tensor_spec nameless{nullptr, 1, GRADWIRE_FLOAT32};
  expect_refused(gradwire_codec_create(cpu, &nameless, 1, nullptr, &codec), "tensor 0 has no name");
  EXPECT_EQ(codec, nullptr);
  gradwire_codec_destroy(codec);

  expect_refused(gradwire_codec_create(cpu, nullptr, 1, nullptr, &codec), "tensors is null");
  expect_refused(gradwire_codec_create(cpu, tensors.data(), -1, nullptr, &codec), "negative length");
  expect_refused(gradwire_codec_create({7, 0}, tensors.data(), 2, nullptr, &codec), "kind 7");
  expect_refused(gradwire_codec_create(cpu, tensors.data(), 2, nullptr, nullptr), "codec is null");
  EXPECT_EQ(gradwire_codec_create({GRADWIRE_CUDA, 999}, tensors.data(), 2, nullptr, &codec),
            GRADWIRE_ERROR_UNAVAILABLE);
  EXPECT_THAT(gradwire_last_error(), testing::HasSubstr("cuda:999"));
}

TEST(CInterface, ZeroedOptionsAreTheDefaults) {
  const gradwire_codec_options zeroed{.size = sizeof zeroed};
  const Codec twin(Device::cpu(), {{"weight", elements}, {"embedding", elements, DType::bfloat16}});
  EXPECT_EQ(message_bytes(create(Device::cpu(), &zeroed)), twin.message_bytes());
  EXPECT_EQ(gradwire_version(), version());
}

TEST(CInterface, OlderStructsAreNotUsedPastTheirEnd) {
  // No struct has grown yet, so this plays a later library, whose last field the caller lacks.
  struct Grown {
    std::uint64_t size;
    std::int64_t old;
    std::int64_t added;
  };
  Grown theirs{.size = offsetof(Grown, added), .old = 1, .added = 2};
  const capi::Sized sized(&theirs, offsetof(Grown, added), "options");
  EXPECT_THAT(sized.read(), testing::FieldsAre(16, 1, 0));
  sized.write({.old = 3, .added = 4});
  EXPECT_THAT(theirs, testing::FieldsAre(16, 3, 2));
}

TEST(CInterface, AnUnknownRoundingIsRefused) {
  const gradwire_codec_options options{.size = sizeof options, .rounding = 99};
  gradwire_codec* codec = nullptr;
  expect_refused(gradwire_codec_create(cpu, tensors.data(), 2, &options, &codec), "unknown rounding 99");
}

TEST(CInterface, NewerOptionsWorkUntilTheySetAnUnknownField) {
  Newer<gradwire_codec_options> options;
  options.known.bits = 4;
  EXPECT_GT(message_bytes(create(Device::cpu(), &options.known)),
            3 * message_bytes(create(Device::cpu(), nullptr)));

  gradwire_codec* codec = nullptr;
  options.added = 1;
  expect_refused(gradwire_codec_create(cpu, tensors.data(), 2, &options.known, &codec), "does not have");
  for (const std::uint64_t size : {0U, 24U, 49U, 0xDEADBEEFU}) {
    options.known.size = size;
    expect_refused(gradwire_codec_create(cpu, tensors.data(), 2, &options.known, &codec), "options->size");
  }
}

TEST(CInterface, StatsFillExactlyTheSizeGiven) {
  const Handle codec = create(Device::cpu(), nullptr);
  Newer<gradwire_codec_stats> stats{.added = 5};
  expect_ok(gradwire_codec_get_stats(codec.get(), &stats.known, nullptr));
  EXPECT_EQ(stats.known.size, sizeof stats);
  EXPECT_EQ(stats.added, 0);

  stats = {.known = {.size = sizeof stats.known}, .added = 5};
  expect_ok(gradwire_codec_get_stats(codec.get(), &stats.known, nullptr));
  EXPECT_EQ(stats.added, 5);
  stats.known.size = 0;
  expect_refused(gradwire_codec_get_stats(codec.get(), &stats.known, nullptr), "stats->size is 0");
}

TEST(CInterface, EachThreadHasItsOwnLastError) {
  std::int64_t bytes = 0;
  expect_refused(gradwire_codec_get_message_bytes(nullptr, &bytes), "codec is null");
  std::thread([] {
    EXPECT_STREQ(gradwire_last_error(), "");
    expect_refused(gradwire_codec_get_stats(nullptr, nullptr, nullptr), "stats is null");
  }).join();
  EXPECT_STREQ(gradwire_last_error(), "codec is null");
}

}  // namespace
}  // namespace gradwire::test
