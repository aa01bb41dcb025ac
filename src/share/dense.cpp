#include "share/exchanges.hpp"
#include "share/route.hpp"

namespace gradwire {
namespace {

std::int64_t elements_of(const Station& station, const BucketSpec& bucket) {
  std::int64_t elements = 0;
  for (const std::size_t tensor : bucket.tensors) elements += station.tensors[tensor].elements;
  return elements;
}

/// A bucket goes through one float32 all-reduce, followed by a place for each rank's stamp.
class Dense final : public Exchanger {
 public:
  Dense(const Station& station, const BucketSpec& bucket)
      : station_(station),
        stamp_{bucket.hash, station.ledger.memory().totals},
        scratch_(station.device(),
                 {{DType::float32, elements_of(station, bucket) + station.transport.ranks()}}) {
    std::int64_t elements = 0;
    for (const std::size_t tensor : bucket.tensors) {
      const std::int64_t length = station.tensors[tensor].elements;
      stretches_.push_back({stretches_.size(), 0, length, elements, station.ledger.residual_start(tensor)});
      elements += length;
    }
    stamps_ = Stamps(station, station.arrangement.across,
                     [&](int rank) { return packed_.slice(elements + rank, 1); });
    station.transport.reserve(packed_.bytes());
  }

  void run(std::span<const View> gradients, Stream stream) override {
    Transport& transport = station_.transport;
    const Device device = station_.device();
    const native::CodecMemory& memory = station_.ledger.memory();
    Verdict* verdict = station_.verdict;
    auto* packed = packed_.as<float>();
    station_.meter.time(Phase::encode, stream, [&] {
      // Dividing first keeps the sum from overflowing.
      run_pass(device, Pack{verdict, infinity_bits, station_.mean_factor(), packed, memory.residuals},
               stretches_, gradients, stream);
      run_pass(device, PostStamps{stamps_.count(), stamps_.places(), transport.rank(), stamp_, verdict},
               stream);
    });
    station_.meter.time(Phase::exchange, stream, [&] { transport.all_reduce(packed_, stream); },
                        {.bytes_sent = ring_bytes(packed_.size, transport.ranks())});
    station_.meter.time(Phase::decode, stream, [&] {
      run_pass(device, CheckStamps{stamps_.count(), stamps_.places(), stamp_, stamps_.findings()}, stream);
      run_pass(device, Unpack{verdict, packed, memory.dropped}, stretches_, gradients, stream);
    });
  }

 private:
  const Station& station_;
  Stamp stamp_;
  std::vector<Stretch> stretches_;
  BucketScratch scratch_;
  View packed_ = scratch_[0];
  Stamps stamps_;
};

}  // namespace

std::unique_ptr<Exchanger> make_dense(const Station& station, const BucketSpec& bucket) {
  return std::make_unique<Dense>(station, bucket);
}

}  // namespace gradwire
