#include <array>

#include "capi/arguments.hpp"
#include "capi/callback_transport.hpp"
#include "comm/calls.hpp"
#include "comm/contexts/fixture.hpp"
#include "core/streams.hpp"
#include "gradwire/constant_cache.hpp"
#include "gradwire/gradwire.h"
#include "gradwire/mirrored_buffer.hpp"
#include "gradwire/nccl.hpp"
#include "gradwire/nd4j.hpp"
#include "gradwire/shared_buffer.hpp"
#include "gradwire/sharer.hpp"
#include "gradwire/workspace.hpp"
#include "memory/gpu_memory.hpp"
#include "support/ranks.hpp"

namespace gradwire::test {
namespace {

constexpr std::int64_t elements = 100'000;

TEST(Queries, MakeNoContext) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  static_cast<void>(nccl_info());
  require_available(Device::cuda(3));
  static_cast<void>(in_process_transports(2, {Device::cuda(3)}));
  EXPECT_THAT(node::contexts(), testing::IsEmpty());
}

TEST(Queries, FindWhereMemoryLies) {
  ASSERT_NO_FATAL_FAILURE(start_afresh());
  const auto seen_from_gpu_3 = [](const void* data) {
    gradwire_device found{};
    EXPECT_EQ(gradwire_device_of({GRADWIRE_CUDA, 3}, data, &found), GRADWIRE_OK);
    return capi::device_from(found);
  };
  const Buffer on_gpu(Device::cuda(1), DType::float32, 8);
  EXPECT_EQ(seen_from_gpu_3(on_gpu.view().slice(5, 1).data), Device::cuda(1));
  EXPECT_EQ(seen_from_gpu_3(Buffer::pinned(Device::cuda(1), DType::float32, 8).view().data), Device::cuda(3));
  EXPECT_EQ(seen_from_gpu_3(&on_gpu), Device::cpu());
  void* managed = nullptr;
  cudaSetDevice(1);
  cudaMallocManaged(&managed, 8);
  EXPECT_EQ(seen_from_gpu_3(managed), Device::cuda(3));
  cudaFree(managed);
  EXPECT_THAT(node::contexts(), testing::ElementsAre(testing::Key(1), testing::Key(3)));

  gradwire_device found{};
  EXPECT_EQ(gradwire_device_of({GRADWIRE_CPU, 0}, &found, &found), GRADWIRE_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(gradwire_device_of({GRADWIRE_CUDA, 3}, &found, nullptr), GRADWIRE_ERROR_INVALID_ARGUMENT);
  EXPECT_EQ(gradwire_device_of({GRADWIRE_CUDA, node::gpus}, &found, &found), GRADWIRE_ERROR_UNAVAILABLE);
}

TEST_P(Contexts, OfAStream) {
  use_and_drop([] {
    auto stream = std::make_unique<OwnedStream>(named, OwnedStream::Priority::high);
    synchronize(named, stream->get());
    return stream;
  });
}

TEST_P(Contexts, OfAnEvent) {
  use_and_drop([] {
    auto event = std::make_unique<Event>(named);
    event->record(nullptr);
    event->hold(nullptr);
    event->wait();
    return event;
  });
  EXPECT_EQ(gradwire_stream_wait({GRADWIRE_CUDA, named.index}, nullptr, nullptr), GRADWIRE_OK);
}

TEST_P(Contexts, OfBuffers) {
  use_and_drop([] {
    auto buffers = std::make_unique<std::array<Buffer, 3>>(
        std::array{Buffer::pinned(named, DType::float32, 8), Buffer::zeros(named, DType::float32, 8),
                   Buffer(named, DType::int8, 8)});
    const auto& [pinned, floats, bytes] = *buffers;
    copy(floats.view(), pinned.view(), nullptr);
    convert(floats.view(), bytes.view(), nullptr);
    static_cast<void>(Buffer::copy_of(floats.view(), Device::cpu()));
    return buffers;
  });
}

TEST_P(Contexts, OfSharedMemory) {
  use_and_drop([] { return std::make_unique<SharedBuffer>(named, DType::float32, 8); });
  use_and_drop([] { return gpu::import_memory(named, {}); });
}

TEST_P(Contexts, OfAMirroredBuffer) {
  use_and_drop([] {
    auto mirror = std::make_unique<MirroredBuffer>(named, DType::float32, 8);
    static_cast<void>(mirror->write(nullptr));
    static_cast<void>(mirror->write_on_host());
    for (int read = 0; read < 2; ++read) static_cast<void>(mirror->read(nullptr));
    return mirror;
  });
}

TEST_P(Contexts, OfAWorkspaceAndACache) {
  const OwnedStream other(named);
  use_and_drop([&] {
    auto workspace = std::make_unique<Workspace>(named, WorkspaceOptions{}, nullptr);
    for (Stream stream : {Stream{}, other.get(), Stream{}}) {
      Workspace::Scope scope(*workspace, stream);
      zero(scope.allocate(DType::float32, elements).view(), stream);
    }
    return workspace;
  });
  use_and_drop([] {
    auto cache = std::make_unique<ConstantCache>(named, 1024);
    const std::vector<float> values{1, 2};
    static_cast<void>(cache->get(view_of(values)));
    return cache;
  });
}

TEST_P(Contexts, OfTheCodecs) {
  const Buffer values = Buffer::zeros(named, DType::float32, elements);
  use_and_drop([&] {
    auto codec = std::make_unique<Codec>(named, std::vector<TensorSpec>{{"w", elements}}, CodecOptions{});
    const Buffer message(named, DType::uint8, codec->message_bytes());
    codec->encode(std::array<ConstView, 1>{values.view()}, message.view(), nullptr);
    codec->decode(message.view(), std::array{values.view()}, 1, nullptr);
    static_cast<void>(codec->stats(nullptr));
    return codec;
  });
  use_and_drop([&] {
    auto codec = std::make_unique<nd4j::Codec>(named, elements);
    const Buffer message(named, DType::int32, nd4j::max_message_words(nd4j::Format::threshold, elements));
    codec->encode(values.view(), std::nullopt, message.view(), {}, nullptr);
    codec->decode(std::array<ConstView, 1>{message.view()}, values.view(), {}, nullptr);
    static_cast<void>(codec->counts(nullptr));
    return codec;
  });
}

TEST_P(Contexts, OfASharerAndItsThread) {
  for (const Exchange exchange : {Exchange::dense, Exchange::gather, Exchange::sharded, Exchange::two_level,
                                  Exchange::reduce_scatter}) {
    run_threads(in_process_transports(4, {named, test_timeout}), [&](Peer transport, Stream stream) {
      if (GetParam() != node::none) cudaSetDevice(GetParam());
      const Buffer gradient = Buffer::zeros(named, DType::float32, elements);
      use_and_drop([&] {
        const SharerOptions options{.exchange = exchange, .rollback = true, .node = transport->rank() / 2};
        auto sharer = std::make_unique<Sharer>(transport, std::vector<TensorSpec>{{"w", elements}}, options);
        sharer->average(std::array{gradient.view()}, stream);
        sharer->roll_back(stream);
        auto bucket = sharer->bucket(std::array<std::size_t, 1>{0});
        sharer->start(bucket, std::array{gradient.view()}, stream);
        sharer->wait(stream);
        sharer->synchronize(stream);
        static_cast<void>(sharer->stats(stream));
        static_cast<void>(sharer->state(stream));
        return sharer;
      });
      EXPECT_EQ(node::current(), GetParam());
    });
  }
}

TEST_P(Contexts, OfTheCallersCollectives) {
  gradwire_collectives calls{.size = sizeof calls, .rank = 0, .ranks = 2};
  calls.all_to_all = [](void* /*context*/, const gradwire_bytes* /*sent*/, const gradwire_bytes* /*received*/,
                        gradwire_stream /*stream*/) -> gradwire_status {
    node::note_work("the caller's all_to_all");
    return GRADWIRE_OK;
  };
  capi::CallbackTransport transport(calls, {named});
  const Buffer data = Buffer::zeros(named, DType::float32, 2);
  for (const char* call : collectives) call_collective(transport, call, data.view(), nullptr);
}

TEST_P(Contexts, OfACallbackThatTimesOut) {
  gradwire_collectives calls{.size = sizeof calls, .rank = 0, .ranks = 2};
  calls.all_to_all = [](void* /*context*/, const gradwire_bytes* /*sent*/, const gradwire_bytes* /*received*/,
                        gradwire_stream /*stream*/) -> gradwire_status { return GRADWIRE_ERROR_TIMEOUT; };
  capi::CallbackTransport transport(calls, {named});
  const Buffer data = Buffer::zeros(named, DType::float32, 2);
  EXPECT_THAT([&] { transport.all_reduce(data.view(), nullptr); },
              fails_with(ErrorCode::timeout, "all_to_all"));
}

std::string caller_label(const testing::TestParamInfo<int>& info) {
  return info.param == node::none ? "no_gpu" : "gpu_" + std::to_string(info.param);
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(FromAThreadOn, Contexts, testing::Values(node::none, 1, 2), caller_label);

}  // namespace gradwire::test
