#pragma once

// The native codec's exchanges, and the parts that they are made of.

#include "encode/coder.hpp"
#include "encode/ledger.hpp"
#include "memory/records.hpp"
#include "share/arrangement.hpp"
#include "share/bucket_scratch.hpp"
#include "share/scheme.hpp"

namespace gradwire {

/// What all of a Sharer's exchangers work with.
struct Station {
  Transport& transport;
  Meter& meter;
  std::span<const TensorSpec> tensors;
  const Arrangement& arrangement;
  const native::Ledger& ledger;
  Verdict* verdict;
  CodecOptions options;
  bool has_loss_scale;

  [[nodiscard]] Device device() const { return transport.device(); }
  [[nodiscard]] float mean_factor() const { return 1.0F / static_cast<float>(transport.ranks()); }
  [[nodiscard]] native::Coder coder(std::span<const std::vector<native::Run>> messages, double bits,
                                    std::uint64_t hash) const;
};

struct BucketSpec {
  std::span<const std::size_t> tensors;
  std::uint64_t hash = 0;  ///< Of their names and lengths, and the budget.
};

/// A bucket's pieces that go to one owner. Stretches count from the start of this rank's lane.
struct Parcel {
  std::vector<native::Run> runs;
  std::vector<Stretch> stretches;
  std::int64_t packed_elements = 0;
};

/// One for each owner of the arrangement's pieces. Each run is a sum over `summed_ranks`.
[[nodiscard]] std::vector<Parcel> parcels_of(const Station& station, const BucketSpec& bucket, int owners,
                                             int summed_ranks);

/// One all-to-all between fixed buffers.
class Leg {
 public:
  Leg(Transport& transport, bool in_node);

  void add(int rank, ConstView sent, View received);
  /// Once all peers are added.
  void reserve() const { transport_.reserve(reserved_); }
  void run(Meter& meter, Stream stream) const;

 private:
  Transport& transport_;
  bool in_node_;
  std::vector<ConstView> sent_;
  std::vector<View> received_;
  std::int64_t bytes_sent_ = 0;
  std::size_t reserved_ = 0;
};

/// Where the header or the stamp of each rank of a group lies.
template <class Mark>
class Marks {
 public:
  Marks() = default;
  /// `place_of(member)` is a view that starts with that member's.
  template <class PlaceOf>
  Marks(const Station& station, const Group& group, PlaceOf place_of)
      : count_(group.size()), ranks_(place_records(group.ranks, station.device())) {
    std::vector<Mark*> places;
    places.reserve(group.ranks.size());
    for (int member = 0; member < count_; ++member)
      places.push_back(static_cast<Mark*>(place_of(member).data));
    places_ = place_records(places, station.device());
    findings_ = {records_in<int>(ranks_), station.verdict, station.ledger.memory().faults};
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] Mark* const* places() const { return records_in<Mark*>(places_); }
  [[nodiscard]] Findings findings() const { return findings_; }

 private:
  int count_ = 0;
  Buffer ranks_;
  Buffer places_;
  Findings findings_{};
};

using Headers = Marks<native::MessageHeader>;
using Stamps = Marks<float>;

// Gather and sharded take views of this rank's lane. Sharded also serves reduce_scatter.
std::unique_ptr<Exchanger> make_gather(const Station& station, const BucketSpec& bucket);
std::unique_ptr<Exchanger> make_sharded(const Station& station, const BucketSpec& bucket);
std::unique_ptr<Exchanger> make_two_level(const Station& station, const BucketSpec& bucket,
                                          std::unique_ptr<Exchanger> across_nodes);
std::unique_ptr<Exchanger> make_dense(const Station& station, const BucketSpec& bucket);

}  // namespace gradwire
