#include "cli/bench/cuda/kernels.cuh"
#include "cli/bench/machine.hpp"
#include "gradwire/buffer.hpp"

namespace gradwire::cli::bench {
namespace {

class Event {
 public:
  Event() { gpu::check(cudaEventCreate(&event_), "cudaEventCreate"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { static_cast<void>(cudaEventDestroy(event_)); }

  void record(Stream stream) { gpu::check(cudaEventRecord(event_, stream), "cudaEventRecord"); }

  [[nodiscard]] double ms_since(const Event& start) const {
    float ms = 0;
    gpu::check(cudaEventElapsedTime(&ms, start.event_, event_), "cudaEventElapsedTime");
    return ms;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

std::int64_t l2_bytes(Device device) {
  int bytes = 0;
  gpu::check(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device.index), "cudaDeviceGetAttribute");
  return bytes;
}

class CudaMachine final : public Machine {
 public:
  explicit CudaMachine(Device device)
      : device_(device),
        stream_(device),
        ballast_(device, DType::uint8, 8 * l2_bytes(device)),
        total_(device, DType::uint8, sizeof(std::int64_t)),
        digest_(device, DType::uint8, sizeof(Digest)) {}

  [[nodiscard]] Device device() const override { return device_; }
  [[nodiscard]] Stream stream() const override { return stream_.get(); }
  [[nodiscard]] int threads() const override { return 0; }
  [[nodiscard]] std::string name() const override { return cuda_info().gpus.at(device_.index).name; }

  [[nodiscard]] std::int64_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t all = 0;
    gpu::check(cudaMemGetInfo(&free, &all), "cudaMemGetInfo");
    return static_cast<std::int64_t>(free);
  }

  void add(View sums, ConstView values) override {
    with_gradient_type(values.dtype, [&](auto sample) {
      using T = decltype(sample);
      gpu::launch(add_kernel<T>, grid_for(sums.size, 4 * add_turns<T>), stream(), sums.as<float>(),
                  values.as<T>(), sums.size);
    });
  }

  void fill(View target) override {
    const View bytes = target.as_bytes();
    gpu::launch(fill_kernel<std::uint8_t>, grid_for(bytes.size, fill_bytes), stream(),
                bytes.as<std::uint8_t>(), bytes.size);
  }

  void generate(const Recipe& recipe, View gradient) override {
    with_gradient_type(gradient.dtype, [&](auto sample) {
      using T = decltype(sample);
      gpu::launch(generate_kernel<T>, grid_for(gradient.size, generate_turns), stream(), recipe,
                  gradient.as<T>(), gradient.size);
    });
  }

  void apply(const Pass& pass, std::int64_t elements) override {
    std::visit(
        [&](auto change) {
          gpu::launch(apply_kernel<decltype(change)>, grid_for(elements, pass_turns), stream(), change,
                      elements);
        },
        pass);
  }

  [[nodiscard]] std::int64_t count(const Question& question, std::int64_t elements) override {
    zero(total_.view(), stream());
    auto* counter = static_cast<unsigned long long*>(total_.view().data);
    std::visit(
        [&](auto ask) {
          gpu::launch(count_kernel<decltype(ask)>, grid_for(elements, count_turns), stream(), ask, elements,
                      counter);
        },
        question);
    std::int64_t total = 0;
    copy(total_.view(), {&total, sizeof total, DType::uint8, Device::cpu()}, stream());
    synchronize(device_, stream());
    return total;
  }

  [[nodiscard]] Digest digest(ConstView values, std::int64_t first) override {
    zero(digest_.view(), stream());
    auto* sums = static_cast<Digest*>(digest_.view().data);
    with_gradient_type(values.dtype, [&](auto sample) {
      using T = decltype(sample);
      gpu::launch(digest_kernel<T>, grid_for(values.size, digest_turns), stream(), values.as<T>(),
                  values.size, first, sums);
    });
    Digest total;
    copy(digest_.view(), {&total, sizeof total, DType::uint8, Device::cpu()}, stream());
    synchronize(device_, stream());
    return total;
  }

  /// Filling the ballast empties L2 before each call, and keeps the GPU busy while the host queues the call.
  [[nodiscard]] std::vector<double> time(int calls, const Prepare& prepare, const Work& work) override {
    std::vector<Event> starts(calls);
    std::vector<Event> stops(calls);
    for (int call = 0; call < calls; ++call) {
      prepare(call + 1 == calls);
      fill(ballast_.view());
      starts[call].record(stream());
      work();
      stops[call].record(stream());
    }
    synchronize(device_, stream());
    std::vector<double> times(calls);
    for (int call = 0; call < calls; ++call) times[call] = stops[call].ms_since(starts[call]);
    return times;
  }

  [[nodiscard]] std::optional<std::int64_t> count_launches(const Work& work) override {
    gpu::check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
    work();
    cudaGraph_t graph = nullptr;
    gpu::check(cudaStreamEndCapture(stream(), &graph), "cudaStreamEndCapture");
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    std::size_t count = 0;
    gpu::check(cudaGraphGetNodes(graph, nullptr, &count), "cudaGraphGetNodes");
    std::vector<cudaGraphNode_t> nodes(count);
    gpu::check(cudaGraphGetNodes(graph, nodes.data(), &count), "cudaGraphGetNodes");
    return std::count_if(nodes.begin(), nodes.end(), [](cudaGraphNode_t node) {
      cudaGraphNodeType type{};
      gpu::check(cudaGraphNodeGetType(node, &type), "cudaGraphNodeGetType");
      return type == cudaGraphNodeTypeKernel || type == cudaGraphNodeTypeMemset;
    });
  }

  [[nodiscard]] std::vector<std::unique_ptr<Baseline>> baselines() override {
    return make_cuda_baselines(*this);
  }

 private:
  Device device_;
  OwnedStream stream_;
  Buffer ballast_;
  Buffer total_;
  Buffer digest_;
};

}  // namespace

std::unique_ptr<Machine> make_cuda_machine(Device gpu) { return std::make_unique<CudaMachine>(gpu); }

}  // namespace gradwire::cli::bench
