#include "cli/bench/contender.hpp"

#include <algorithm>
#include <array>

#include "gradwire/buffer.hpp"
#include "gradwire/mpi.hpp"

namespace gradwire::cli::bench {
namespace {

constexpr const char* tensor_name = "gradient";

class SharerContender final : public Contender {
 public:
  SharerContender(const std::shared_ptr<Transport>& transport, std::int64_t elements,
                  const SharerOptions& options)
      : rank_(transport->rank()), sharer_(transport, {{tensor_name, elements}}, options) {}

  [[nodiscard]] std::string name() const override { return std::string(name_of(sharer_.route().exchange)); }

  [[nodiscard]] Promise promise() const override {
    const bool scattered = takes(Exchange::reduce_scatter);
    return {.bits = takes(Exchange::dense) ? 32 : sharer_.budget().bits,
            .scattered = scattered,
            .equal_replicas = !scattered};
  }

  void exchange(View gradient, Stream stream) override {
    sharer_.average(std::array{gradient}, stream);
    sharer_.synchronize(stream);
  }

  [[nodiscard]] SharerStats stats(Stream stream) override { return sharer_.stats(stream); }

  [[nodiscard]] std::optional<ConstView> residual() override {
    if (takes(Exchange::dense)) return std::nullopt;
    return sharer_.residual(tensor_name);
  }

  [[nodiscard]] std::optional<Shard> shard() const override { return sharer_.shard(tensor_name, rank_); }
  [[nodiscard]] const Route* route() const override { return &sharer_.route(); }
  [[nodiscard]] const Budget* budget() const override { return &sharer_.budget(); }

 private:
  [[nodiscard]] bool takes(Exchange exchange) const { return sharer_.route().exchange == exchange; }

  int rank_;
  Sharer sharer_;
};

class AllReduce : public Contender {
 public:
  AllReduce(int ranks, DType dtype) : ranks_(ranks), dtype_(dtype) {}

  [[nodiscard]] Promise promise() const final {
    return {.dtype = dtype_, .bits = 8 * static_cast<double>(size_of(dtype_)), .sum = true};
  }

  void exchange(View gradient, Stream stream) final {
    sum(gradient, stream);
    bytes_sent_ += 2 * gradient.as_bytes().size * (ranks_ - 1) / ranks_;
  }

  [[nodiscard]] SharerStats stats(Stream /*stream*/) final { return {.bytes_sent = bytes_sent_}; }

 private:
  virtual void sum(View gradient, Stream stream) = 0;

  int ranks_;
  DType dtype_;
  std::int64_t bytes_sent_ = 0;
};

class NcclAllReduce final : public AllReduce {
 public:
  NcclAllReduce(Transport& transport, DType dtype)
      : AllReduce(transport.ranks(), dtype), transport_(transport) {}

  [[nodiscard]] std::string name() const override {
    return promise().dtype == DType::float32 ? "ncclAllReduce" : "ncclAllReduce-bf16";
  }

 private:
  void sum(View gradient, Stream stream) override {
    transport_.all_reduce(gradient, stream);
    transport_.synchronize(stream);
  }

  Transport& transport_;
};

/// The blocking call, which is the one that MPI libraries tune. GPU data goes through pinned memory, as
/// in the MPI transport.
class MpiAllReduce final : public AllReduce {
 public:
  MpiAllReduce(const Transport& transport, std::int64_t elements)
      : AllReduce(transport.ranks(), DType::float32) {
    if (transport.device().is_cuda()) staging_ = Buffer::pinned(transport.device(), DType::float32, elements);
  }

  [[nodiscard]] std::string name() const override { return "MPI_Allreduce"; }

 private:
  void sum(View gradient, Stream stream) override {
    constexpr std::int64_t most_in_a_call = 1 << 28;
    const auto carry = [&](View from, View to) {
      if (staging_.size() == 0) return;
      copy(from, to, stream);
      synchronize(gradient.device, stream);
    };
    const View data = staging_.size() > 0 ? staging_.view() : gradient;
    carry(gradient, data);
    for (std::int64_t done = 0; done < data.size; done += most_in_a_call) {
      const View piece = data.slice(done, std::min(most_in_a_call, data.size - done));
      // The communicator's default handler ends the job on an error.
      MPI_Allreduce(MPI_IN_PLACE, piece.data, static_cast<int>(piece.size), MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    }
    carry(data, gradient);
  }

  Buffer staging_;
};

}  // namespace

std::unique_ptr<Contender> make_sharer(const std::shared_ptr<Transport>& transport, std::int64_t elements,
                                       const SharerOptions& options) {
  return std::make_unique<SharerContender>(transport, elements, options);
}

std::unique_ptr<Contender> make_all_reduce(Transport& transport, std::int64_t elements, DType dtype) {
  if (transport.name() == "nccl") return std::make_unique<NcclAllReduce>(transport, dtype);
  return std::make_unique<MpiAllReduce>(transport, elements);
}

}  // namespace gradwire::cli::bench
