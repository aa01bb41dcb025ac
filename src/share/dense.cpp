#include "share/exchanges.hpp"
#include "share/route.hpp"

namespace gradwire {
namespace {

/// A bucket goes through one float32 all-reduce, followed by a place for each rank's stamp.
class Dense final : public Exchanger {
 public:
  Dense(const Station& station, const BucketSpec& bucket)
      : station_(station), stamp_{bucket.hash, station.ledger.memory().totals} {
    std::int64_t elements = 0;
    for (const std::size_t tensor : bucket.tensors) {
      const std::int64_t length = station.tensors[tensor].elements;
      stretches_.push_back({stretches_.size(), 0, length, elements, station.ledger.residual_start(tensor)});
      elements += length;
    }
    packed_ = Buffer(station.device(), DType::float32, elements + station.transport.size());
    stamps_ = Stamps(station, station.arrangement.across,
                     [&](int rank) { return packed_.view().slice(elements + rank, 1); });
    station.transport.reserve(packed_.view().bytes());
  }

  void run(std::span<const View> gradients, Stream stream) override {
    Transport& transport = station_.transport;
    const Device device = station_.device();
    const native::CodecMemory& memory = station_.ledger.memory();
    Verdict* verdict = station_.verdict;
    auto* packed = packed_.view().as<float>();
    station_.meter.time(Phase::encode, stream, [&] {
      // Dividing first keeps the sum from overflowing.
      run_pass(device, Pack{verdict, infinity_bits, station_.mean_factor(), packed, memory.residuals},
               stretches_, gradients, stream);
      run_pass(device, PostStamps{stamps_.count(), stamps_.places(), transport.rank(), stamp_, verdict},
               stream);
    });
    station_.meter.time(Phase::exchange, stream, [&] { transport.all_reduce(packed_.view(), stream); },
                        {.bytes_sent = ring_bytes(packed_.size(), transport.size())});
    station_.meter.time(Phase::decode, stream, [&] {
      run_pass(device, CheckStamps{stamps_.count(), stamps_.places(), stamp_, stamps_.findings()}, stream);
      run_pass(device, Unpack{verdict, packed, memory.dropped}, stretches_, gradients, stream);
    });
  }

 private:
  const Station& station_;
  Stamp stamp_;
  std::vector<Stretch> stretches_;
  Buffer packed_;
  Stamps stamps_;
};

}  // namespace

std::unique_ptr<Exchanger> make_dense(const Station& station, const BucketSpec& bucket) {
  return std::make_unique<Dense>(station, bucket);
}

}  // namespace gradwire
