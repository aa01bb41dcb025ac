#include <utility>

#include "share/exchanges.hpp"

namespace gradwire {
namespace {

using Messages = std::vector<std::vector<native::Run>>;

/// The parcels' runs, but none for `left_out`.
Messages messages_of(const std::vector<Parcel>& parcels, int left_out = -1) {
  Messages messages;
  for (const Parcel& parcel : parcels) messages.push_back(parcel.runs);
  if (left_out >= 0) messages[left_out].clear();
  return messages;
}

std::vector<Stretch> stretches_of(const std::vector<Parcel>& parcels, int left_out = -1) {
  std::vector<Stretch> stretches;
  for (int owner = 0; std::cmp_less(owner, parcels.size()); ++owner) {
    if (owner == left_out) continue;
    stretches.insert(stretches.end(), parcels[owner].stretches.begin(), parcels[owner].stretches.end());
  }
  return stretches;
}

View message_in(View messages, const native::Coder& coder, int owner) {
  const std::vector<std::int64_t>& starts = coder.layout().message_starts;
  return messages.slice(starts[owner], starts[owner + 1] - starts[owner]);
}

/// The first leg: each owner gets the sum over ranks of its pieces. Every rank sends every owner at least a
/// header, so all learn of a bucket that is not finite.
class SumAtOwners {
 public:
  SumAtOwners(const Station& station, std::uint64_t hash, const std::vector<Parcel>& parcels)
      : station_(station),
        group_(station.arrangement.across),
        own_(parcels[group_.me].stretches),
        foreign_(stretches_of(parcels, group_.me)),
        encoder_(station.coder(messages_of(parcels, group_.me), station.arrangement.legs.out, hash)),
        decoder_(station.coder({&parcels[group_.me].runs, 1}, station.arrangement.legs.out, hash)),
        scratch_(station.device(), {{DType::int32, encoder_.layout().message_words},
                                    {DType::int32, decoder_.layout().message_words * (group_.size() - 1)},
                                    {DType::float32, parcels[group_.me].packed_elements}}),
        sent_headers_(station, group_, [&](int owner) { return message_in(outgoing_, encoder_, owner); }),
        received_headers_(station, group_, [&](int member) { return message_from(member); }),
        leg_(station.transport, false),
        inputs_(foreign_.size()) {
    for (const Stretch& stretch : own_) sum_views_.push_back(sums_.slice(stretch.packed, stretch.elements));
    for (int member = 0; member < group_.size(); ++member) {
      if (member == group_.me) continue;
      leg_.add(group_.ranks[member], message_in(outgoing_, encoder_, member), message_from(member));
    }
    leg_.reserve();
  }

  /// `scans` makes this rank's own pieces count towards the verdict that it sends.
  void run(std::span<const View> gradients, bool scans, Stream stream) {
    const Device device = station_.device();
    for (std::size_t index = 0; index < foreign_.size(); ++index)
      inputs_[index] = foreign_[index].in(gradients);
    station_.meter.time(Phase::encode, stream, [&] {
      if (scans) run_pass(device, Scan{station_.verdict}, own_, gradients, stream);
      encoder_.encode(inputs_, outgoing_, stream);
      run_pass(device, SpreadHeader{group_.size(), sent_headers_.places(), station_.verdict}, stream);
    });
    leg_.run(station_.meter, stream);
    station_.meter.time(Phase::decode, stream, [&] {
      // The sums go on even if they are to be withheld, so that they are counted as dropped just once.
      run_pass(device,
               MergeHeaders{group_.size(), received_headers_.places(), decoder_.layout().hash, false,
                            received_headers_.findings()},
               stream);
      if (group_.size() > 1) {
        decoder_.decode(incoming_, sum_views_, 1, stream);
      } else {
        zero(sums_, stream);
      }
      run_pass(device, AddOwn{station_.verdict, sums()}, own_, gradients, stream);
    });
  }

  [[nodiscard]] const std::vector<Stretch>& own() const { return own_; }
  [[nodiscard]] float* sums() const { return sums_.as<float>(); }
  [[nodiscard]] const std::vector<View>& sum_views() const { return sum_views_; }

 private:
  /// This rank's message to itself is a bare header.
  [[nodiscard]] View message_from(int member) const {
    if (member == group_.me) return message_in(outgoing_, encoder_, member);
    const std::int64_t words = decoder_.layout().message_words;
    return incoming_.slice((member - (member > group_.me ? 1 : 0)) * words, words);
  }

  const Station& station_;
  const Group& group_;
  std::vector<Stretch> own_;
  std::vector<Stretch> foreign_;
  native::Coder encoder_;
  native::Coder decoder_;
  BucketScratch scratch_;
  View outgoing_ = scratch_[0];
  View incoming_ = scratch_[1];
  View sums_ = scratch_[2];
  Headers sent_headers_;
  Headers received_headers_;
  Leg leg_;
  std::vector<ConstView> inputs_;
  std::vector<View> sum_views_;
};

class ReduceScatter final : public Exchanger {
 public:
  ReduceScatter(const Station& station, std::uint64_t hash, const std::vector<Parcel>& parcels)
      : station_(station), first_leg_(station, hash, parcels) {}

  void run(std::span<const View> gradients, Stream stream) override {
    first_leg_.run(gradients, true, stream);
    const native::CodecMemory& memory = station_.ledger.memory();
    station_.meter.time(Phase::decode, stream, [&] {
      run_pass(station_.device(),
               SettleShard{station_.verdict, station_.mean_factor(), first_leg_.sums(), memory.residuals,
                           memory.dropped},
               first_leg_.own(), gradients, stream);
    });
  }

 private:
  const Station& station_;
  SumAtOwners first_leg_;
};

/// An owner encodes its sums with its own residual, which thus takes the error of the second rounding.
class Sharded final : public Exchanger {
 public:
  Sharded(const Station& station, std::uint64_t hash, const std::vector<Parcel>& parcels,
          const std::vector<Parcel>& summed)
      : station_(station),
        group_(station.arrangement.across),
        first_leg_(station, hash, parcels),
        stretches_(stretches_of(summed)),
        encoder_(station.coder({&summed[group_.me].runs, 1}, station.arrangement.legs.back, hash)),
        decoder_(station.coder(messages_of(summed), station.arrangement.legs.back, hash)),
        scratch_(station.device(), {{DType::int32, decoder_.layout().message_words}}),
        headers_(station, group_, [&](int owner) { return message_of(owner); }),
        leg_(station.transport, false),
        sums_(first_leg_.sum_views().begin(), first_leg_.sum_views().end()),
        results_(stretches_.size()) {
    for (int member = 0; member < group_.size(); ++member) {
      if (member != group_.me) leg_.add(group_.ranks[member], message_of(group_.me), message_of(member));
    }
    leg_.reserve();
  }

  void run(std::span<const View> gradients, Stream stream) override {
    const Device device = station_.device();
    for (std::size_t index = 0; index < stretches_.size(); ++index)
      results_[index] = stretches_[index].in(gradients);
    first_leg_.run(gradients, false, stream);
    station_.meter.time(Phase::encode, stream, [&] {
      encoder_.encode(sums_, message_of(group_.me), stream);
      run_pass(device, SpreadHeader{1, headers_.places() + group_.me, station_.verdict}, stream);
    });
    leg_.run(station_.meter, stream);
    station_.meter.time(Phase::decode, stream, [&] {
      run_pass(
          device,
          MergeHeaders{group_.size(), headers_.places(), decoder_.layout().hash, true, headers_.findings()},
          stream);
      decoder_.decode(messages_, results_, station_.mean_factor(), stream);
    });
  }

 private:
  [[nodiscard]] View message_of(int owner) const { return message_in(messages_, decoder_, owner); }

  const Station& station_;
  const Group& group_;
  SumAtOwners first_leg_;
  std::vector<Stretch> stretches_;
  native::Coder encoder_;
  native::Coder decoder_;
  BucketScratch scratch_;
  View messages_ = scratch_[0];
  Headers headers_;
  Leg leg_;
  std::vector<ConstView> sums_;
  std::vector<View> results_;
};

}  // namespace

std::unique_ptr<Exchanger> make_sharded(const Station& station, const BucketSpec& bucket) {
  const Arrangement& arrangement = station.arrangement;
  const int owners = arrangement.across.size();
  const std::vector<Parcel> parcels = parcels_of(station, bucket, owners, arrangement.node.size());
  if (arrangement.route.exchange == Exchange::reduce_scatter) {
    return std::make_unique<ReduceScatter>(station, bucket.hash, parcels);
  }
  return std::make_unique<Sharded>(station, bucket.hash, parcels,
                                   parcels_of(station, bucket, owners, station.transport.ranks()));
}

}  // namespace gradwire
