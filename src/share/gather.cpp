#include <optional>

#include "share/exchanges.hpp"

namespace gradwire {
namespace {

/// Every rank decodes every message, in rank order, and so gets the same bits.
class Gather final : public Exchanger {
 public:
  Gather(const Station& station, std::uint64_t hash, Parcel parcel)
      : station_(station),
        group_(station.arrangement.across),
        stretches_(std::move(parcel.stretches)),
        coder_(station.coder({&parcel.runs, 1}, station.options.bits, hash)),
        scratch_(station.device(), {{DType::uint8, coder_.layout().bytes() * group_.size()}}),
        headers_(station, group_, [&](int member) { return message_of(member); }),
        inputs_(stretches_.size()),
        results_(stretches_.size()) {
    if (group_.size() == station.transport.ranks()) {
      station.transport.reserve(messages_.bytes());
      return;
    }
    among_some_.emplace(station.transport, false);
    for (int member = 0; member < group_.size(); ++member) {
      if (member != group_.me)
        among_some_->add(group_.ranks[member], message_of(group_.me), message_of(member));
    }
    among_some_->reserve();
  }

  void run(std::span<const View> gradients, Stream stream) override {
    for (std::size_t index = 0; index < stretches_.size(); ++index) {
      inputs_[index] = results_[index] = stretches_[index].in(gradients);
    }
    Meter& meter = station_.meter;
    meter.time(Phase::encode, stream, [&] {
      coder_.encode(inputs_, message_of(group_.me), stream);
      run_pass(station_.device(), SpreadHeader{1, headers_.places() + group_.me, station_.verdict}, stream);
    });
    if (among_some_) {
      among_some_->run(meter, stream);
    } else {
      meter.time(Phase::exchange, stream, [&] { station_.transport.all_gather(messages_, stream); },
                 {.bytes_sent = coder_.layout().bytes() * (group_.size() - 1)});
    }
    meter.time(Phase::decode, stream, [&] {
      run_pass(
          station_.device(),
          MergeHeaders{headers_.count(), headers_.places(), coder_.layout().hash, true, headers_.findings()},
          stream);
      coder_.decode(messages_, results_, station_.mean_factor(), stream);
    });
  }

 private:
  [[nodiscard]] View message_of(int member) const {
    return messages_.slice(member * coder_.layout().bytes(), coder_.layout().bytes());
  }

  const Station& station_;
  const Group& group_;
  std::vector<Stretch> stretches_;
  native::Coder coder_;
  BucketScratch scratch_;
  View messages_ = scratch_[0];
  Headers headers_;
  std::optional<Leg> among_some_;
  std::vector<ConstView> inputs_;
  std::vector<View> results_;
};

}  // namespace

std::unique_ptr<Exchanger> make_gather(const Station& station, const BucketSpec& bucket) {
  return std::make_unique<Gather>(station, bucket.hash,
                                  parcels_of(station, bucket, 1, station.arrangement.node.size()).front());
}

}  // namespace gradwire
