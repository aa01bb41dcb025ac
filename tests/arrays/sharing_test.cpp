// Buffers that sides, streams, threads and processes share.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "gradwire/constant_cache.hpp"
#include "gradwire/mirrored_buffer.hpp"
#include "gradwire/shared_buffer.hpp"
#include "support/devices.hpp"
#include "support/stall.hpp"

namespace gradwire::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using Contents = MirroredBuffer::Contents;
constexpr auto invalid = ErrorCode::invalid_argument;

class Mirrors : public DeviceTest {
 protected:
  static void set_on_host(MirroredBuffer mirror, std::vector<float> values,
                          Contents contents = Contents::keep) {
    const auto access = mirror.write_on_host(contents);
    copy(view_of(values), access.view(), nullptr);
  }
  static void set_on_device(MirroredBuffer mirror, ConstView values, Stream on,
                            Contents contents = Contents::keep) {
    const auto access = mirror.write(on, contents);
    copy(values, access.view(), on);
  }
  static void get_on_device(const MirroredBuffer& mirror, View target, Stream on) {
    const auto access = mirror.read(on);
    copy(access.view(), target, on);
  }
  static std::vector<float> on_host(const MirroredBuffer& mirror) {
    const auto access = mirror.read_on_host();
    return download(access.view(), nullptr);
  }
  [[nodiscard]] std::vector<float> on_device(const MirroredBuffer& mirror) const {
    const auto access = mirror.read(stream());
    return download(access.view(), stream());
  }
};

TEST_P(Mirrors, CopyOnlyWhatIsStale) {
  const Buffer values = upload<float>({7, 8, 9}, device());
  const std::int64_t allocations = buffer_allocations();
  const MirroredBuffer mirror(device(), DType::float32, 3);
  set_on_host(mirror, {1, 2, 3});
  EXPECT_EQ(buffer_allocations(), allocations + 1);
  for (int read = 0; read < 5; ++read) {
    EXPECT_THAT(on_device(mirror), ElementsAre(1, 2, 3));
    EXPECT_THAT(on_host(mirror), ElementsAre(1, 2, 3));
  }
  EXPECT_THAT(mirror.copies(), FieldsAre(1, 0));

  set_on_device(mirror, values.view(), stream());
  set_on_host(mirror.slice(1, 1), {5}, Contents::discard);
  EXPECT_THAT(on_device(mirror), ElementsAre(7, 5, 9));
  EXPECT_THAT(mirror.copies(), FieldsAre(2, 1));

  set_on_host(mirror, {0, 0, 0});
  set_on_device(mirror, values.view(), stream(), Contents::discard);
  EXPECT_THAT(on_host(mirror.slice(1, 2).slice(1, 1)), ElementsAre(9));
  EXPECT_THAT(mirror.copies(), FieldsAre(2, 2));
  EXPECT_EQ(buffer_allocations(), allocations + 2);
}

TEST_P(Mirrors, TakeABufferFromEitherSide) {
  for (const Device place : {Device::cpu(), device()}) {
    const MirroredBuffer mirror(device(), upload<float>({1, 2}, place));
    EXPECT_THAT(on_host(mirror), ElementsAre(1, 2));
    EXPECT_THAT(on_device(mirror), ElementsAre(1, 2));
  }
}

TEST_P(Mirrors, EventsOrderStreamsAndTheHost) {
  const Buffer values = upload<float>({2, 3}, device());
  const Buffer seen = Buffer::zeros(device(), DType::float32, 4);
  const OwnedStream other(device());
  const MirroredBuffer mirror(device(), DType::float32, 1);
  set_on_host(mirror, {0});
  EXPECT_THAT(on_device(mirror), ElementsAre(0));
  constexpr Seconds delay(0.05);
  {
    const Stall before_upload(device(), delay, stream());
    set_on_host(mirror, {1});
    get_on_device(mirror, seen.view().slice(0, 1), stream());
    set_on_host(mirror, {-1});
  }
  {
    const Stall before_upload(device(), delay, stream());
    static_cast<void>(mirror.read(stream()));
    get_on_device(mirror, seen.view().slice(3, 1), other.get());
    synchronize(device(), other.get());
  }
  {
    const Stall before_write(device(), delay, stream());
    set_on_device(mirror, values.view().slice(0, 1), stream());
    get_on_device(mirror, seen.view().slice(1, 1), other.get());
    synchronize(device(), other.get());
    EXPECT_THAT(on_host(mirror), ElementsAre(2));
  }
  const Stall before_read(device(), delay, other.get());
  get_on_device(mirror, seen.view().slice(2, 1), other.get());
  set_on_device(mirror, values.view().slice(1, 1), stream());
  EXPECT_THAT(on_host(mirror), ElementsAre(3));
  EXPECT_THAT(download(seen.view(), other.get()), ElementsAre(1, 2, 2, -1));
}

TEST_P(Mirrors, DoNotWaitForUnrelatedWork) {
  const Buffer value = upload<float>({2}, device());
  const OwnedStream unrelated(device());
  const MirroredBuffer mirror(device(), DType::float32, 1);
  const auto round_trip = [&] {
    set_on_host(mirror, {1});
    set_on_device(mirror, value.view(), stream());
    EXPECT_THAT(on_host(mirror), ElementsAre(2));
  };
  round_trip();
  const Stall stall(device(), Seconds(2), unrelated.get());
  round_trip();
  EXPECT_FALSE(stall.has_expired());
}

TEST_P(Mirrors, RefuseAccessesThatCannotBeOrdered) {
  MirroredBuffer mirror(device(), DType::float32, 2);
  EXPECT_THAT([&] { return mirror.read_on_host(); }, fails_with(invalid, "before anything was written"));
  EXPECT_THAT([&] { return mirror.slice(1, 2); }, fails_with(invalid, "outside"));
  {
    const auto writing = mirror.write_on_host();
    zero(writing.view(), nullptr);
    EXPECT_THAT(on_host(mirror), ElementsAre(0, 0));
    EXPECT_THAT([&] { return mirror.read(stream()); }, fails_with(invalid, "being written on the host"));
  }
  const auto reading = mirror.read(stream());
  EXPECT_THAT(on_host(mirror), ElementsAre(0, 0));
  EXPECT_THAT([&] { return mirror.write_on_host(); }, fails_with(invalid, "being read on the device"));
}

using SharedBuffers = DeviceTest;

/// The exit status of a process that opens the handle, and copies the first half over the second.
int run_peer(const SharedBuffer::Handle& handle, Device device) {
  std::vector<std::string> words{"shared_peer", name_of(device)};
  for (const std::byte byte : handle) words.push_back(std::to_string(static_cast<int>(byte)));
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  const std::filesystem::path program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(words[0]);
  pid_t peer = 0;
  int status = 0;
  if (posix_spawn(&peer, program.c_str(), nullptr, nullptr, arguments.data(), environ) != 0) return -1;
  return waitpid(peer, &status, 0) == peer && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST_P(SharedBuffers, AnotherProcessReadsAndWrites) {
  std::optional<SharedBuffer> shared(std::in_place, device(), DType::int64, 4);
  const SharedBuffer::Handle handle = shared->handle();
  Buffer kept = shared->buffer().slice(0, 4);
  shared.reset();
  copy(upload<std::int64_t>({5, 6}, device()).view(), kept.view().slice(0, 2), stream());
  EXPECT_THAT(download<std::int64_t>(kept.view(), stream()), ElementsAre(5, 6, 0, 0));
  ASSERT_EQ(run_peer(handle, device()), 0);
  EXPECT_THAT(download<std::int64_t>(kept.view(), stream()), ElementsAre(5, 6, 5, 6));

  kept = {};
  const SharedBuffer with_the_same_descriptor(device(), DType::int64, 4);
  EXPECT_EQ(run_peer(handle, device()), static_cast<int>(ErrorCode::unavailable));
}

TEST_P(SharedBuffers, BadHandlesNameTheCause) {
  const SharedBuffer shared(device(), DType::float32, 2);
  SharedBuffer::Handle handle = shared.handle();
  const auto open = [&] { return SharedBuffer::open(handle, device()); };
  EXPECT_THAT(open, fails_with(invalid, "this process made"));
  const Device other_kind = device().is_cuda() ? Device::cpu() : Device::cuda();
  EXPECT_THAT([&] { return SharedBuffer::open(handle, other_kind); }, fails_with(invalid, "not on"));
  handle[24] = std::byte{200};  // The length.
  EXPECT_EQ(run_peer(handle, device()), static_cast<int>(ErrorCode::bad_message));
  handle[4] = std::byte{2};
  EXPECT_THAT(open, fails_with(ErrorCode::bad_message, "version 2"));
  handle = {};
  EXPECT_THAT(open, fails_with(ErrorCode::bad_message, "not the handle"));
  EXPECT_THAT([] { return SharedBuffer(device(), DType::float32, 0); }, fails_with(invalid, "0 float32"));
}

using Constants = DeviceTest;

TEST_P(Constants, AreKeyedByTypeAndBitsWithinTheBudget) {
  ConstantCache cache(device(), 24);
  const auto get = [&](auto value) { return cache.get(view_of(&value, 1, Device::cpu())); };
  const ConstantCache::Constant zero = get(0.0F);
  EXPECT_EQ(get(0.0F)->data, zero->data);
  EXPECT_NE(get(-0.0F)->data, zero->data);
  EXPECT_EQ(get(std::int32_t{0})->dtype, DType::int32);
  const ConstantCache::Constant wide = get(2.5);
  EXPECT_THAT(cache.stats(), FieldsAre(20, 4, 1, 0));

  const ConstantCache::Constant over_budget = get(3.5);
  EXPECT_NE(get(3.5)->data, over_budget->data);
  EXPECT_EQ(get(1.0F)->device, device());
  EXPECT_THAT(cache.stats(), FieldsAre(24, 5, 1, 2));

  cache.clear();
  EXPECT_NE(get(2.5)->data, wide->data);
  EXPECT_THAT(cache.stats(), FieldsAre(8, 1, 1, 2));
  EXPECT_THAT(download<double>(*wide, stream()), ElementsAre(2.5));
  EXPECT_THAT(download<double>(*over_budget, stream()), ElementsAre(3.5));
  EXPECT_THAT([&] { return cache.get({&cache, 1, DType::uint8, Device::cuda()}); },
              fails_with(invalid, "host"));
}

TEST_P(Constants, ThreadsGetOneCopyOfEach) {
  constexpr int threads = 4;
  constexpr int tables = 50;
  ConstantCache cache(device(), 1 << 20);
  std::vector<std::vector<const void*>> found(threads);
  {
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    for (auto& addresses : found) {
      workers.emplace_back([&] {
        for (int table = 1; table <= tables; ++table) {
          const std::vector<std::int16_t> narrow(table, 1);
          const std::vector<double> wide(table, 1);
          addresses.push_back(cache.get(view_of(narrow))->data);
          addresses.push_back(cache.get(view_of(wide))->data);
        }
      });
    }
  }
  EXPECT_THAT(found, testing::Each(found[0]));
  EXPECT_THAT(cache.stats(),
              FieldsAre(10 * tables * (tables + 1) / 2, 2 * tables, 2 * tables * (threads - 1), 0));
}

GRADWIRE_ON_ALL_DEVICES(Mirrors);
GRADWIRE_ON_ALL_DEVICES(SharedBuffers);
GRADWIRE_ON_ALL_DEVICES(Constants);

}  // namespace
}  // namespace gradwire::test
