#include <optional>

#include "share/exchanges.hpp"
#include "share/route.hpp"

namespace gradwire {
namespace {

/// Sums each lane inside the node in float32, has another exchanger average it across nodes, and hands the
/// results around. A lane's part is a stamp, and then its pieces.
class TwoLevel final : public Exchanger {
 public:
  TwoLevel(const Station& station, const BucketSpec& bucket, std::unique_ptr<Exchanger> across_nodes)
      : station_(station),
        node_(station.arrangement.node),
        stamp_{bucket.hash, station.ledger.memory().totals},
        across_nodes_(std::move(across_nodes)),
        inward_(station.transport, true),
        outward_(station.transport, true) {
    std::vector<Shard> own(bucket.tensors.size());
    for (int lane = 0; lane < node_.size(); ++lane) {
      std::int64_t end = part_starts_.back() + lane_alignment;
      for (std::size_t view = 0; view < bucket.tensors.size(); ++view) {
        const Piece piece = piece_of(station.arrangement.lanes[bucket.tensors[view]], lane);
        if (piece.elements > 0) stretches_.push_back({view, piece.first, piece.elements, end});
        if (lane == node_.me) own[view] = {end, piece.elements};
        end += lane_floats(piece.elements);
      }
      part_starts_.push_back(end);
    }
    const std::int64_t own_part = part_starts_[node_.me + 1] - part_starts_[node_.me];
    scratch_.emplace(station.device(),
                     std::initializer_list<ScratchSpec>{{DType::float32, part_starts_.back()},
                                                        {DType::float32, own_part * (node_.size() - 1)}});
    parts_ = (*scratch_)[0];
    received_ = (*scratch_)[1];
    for (const Shard& shard : own) lane_views_.push_back(parts_.slice(shard.first, shard.elements));

    part_stamps_ = Stamps(station, node_, [&](int lane) { return part(lane); });
    received_stamps_ = Stamps(station, node_, [&](int member) { return part_from(member); });
    for (int member = 0; member < node_.size(); ++member) {
      if (member == node_.me) continue;
      inward_.add(node_.ranks[member], part(member), part_from(member));
      outward_.add(node_.ranks[member], part(node_.me), part(member));
    }
    inward_.reserve();
    outward_.reserve();
  }

  void run(std::span<const View> gradients, Stream stream) override {
    const Device device = station_.device();
    Meter& meter = station_.meter;
    Verdict* verdict = station_.verdict;
    auto* packed = parts_.as<float>();
    meter.time(Phase::encode, stream, [&] {
      // What passes cannot overflow a node's sum, so all lanes reach the same verdict before they encode.
      const float limit = float_of(native::overflow_bits) / static_cast<float>(node_.size());
      run_pass(device, Pack{verdict, bits_of(limit), 1, packed, nullptr}, stretches_, gradients, stream);
      run_pass(device, PostStamps{node_.size(), part_stamps_.places(), -1, stamp_, verdict}, stream);
    });
    inward_.run(meter, stream);
    meter.time(Phase::encode, stream, [&] {
      check(received_stamps_, stream);
      const View own = part(node_.me);
      const Stretch pieces{0, lane_alignment, own.size - lane_alignment, lane_alignment};
      run_pass(device, SumParts{own.as<float>(), received_.as<float>(), own.size, node_.size() - 1},
               {&pieces, 1}, {&own, 1}, stream);
    });
    across_nodes_->run(lane_views_, stream);
    run_pass(device, PostStamps{node_.size(), part_stamps_.places(), node_.me, stamp_, verdict}, stream);
    outward_.run(meter, stream);
    meter.time(Phase::decode, stream, [&] {
      check(part_stamps_, stream);
      run_pass(device, Unpack{verdict, packed, nullptr}, stretches_, gradients, stream);
    });
  }

 private:
  [[nodiscard]] View part(int lane) const {
    return parts_.slice(part_starts_[lane], part_starts_[lane + 1] - part_starts_[lane]);
  }

  /// What a member of the node has for this rank's lane.
  [[nodiscard]] View part_from(int member) const {
    const View own = part(node_.me);
    if (member == node_.me) return own;
    return received_.slice((member - (member > node_.me ? 1 : 0)) * own.size, own.size);
  }

  void check(const Stamps& stamps, Stream stream) const {
    run_pass(station_.device(), CheckStamps{stamps.count(), stamps.places(), stamp_, stamps.findings()},
             stream);
  }

  const Station& station_;
  const Group& node_;
  Stamp stamp_;
  std::unique_ptr<Exchanger> across_nodes_;
  std::vector<Stretch> stretches_;
  std::vector<std::int64_t> part_starts_{0};
  std::optional<BucketScratch> scratch_;
  View parts_;
  View received_;
  std::vector<View> lane_views_;
  Stamps part_stamps_;
  Stamps received_stamps_;
  Leg inward_;
  Leg outward_;
};

}  // namespace

std::unique_ptr<Exchanger> make_two_level(const Station& station, const BucketSpec& bucket,
                                          std::unique_ptr<Exchanger> across_nodes) {
  return std::make_unique<TwoLevel>(station, bucket, std::move(across_nodes));
}

}  // namespace gradwire
