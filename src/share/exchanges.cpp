#include "share/exchanges.hpp"

#include "share/route.hpp"

namespace gradwire {

native::Coder Station::coder(std::span<const std::vector<native::Run>> messages, double bits,
                             std::uint64_t hash) const {
  native::CodecMemory memory = ledger.memory();
  memory.loss_scale = has_loss_scale ? &verdict->loss_scale : nullptr;
  memory.dropped_weight = static_cast<float>(arrangement.node.size());
  memory.counts_steps = false;
  return {device(), native::Layout(messages, bits, hash), memory, options};
}

std::vector<Parcel> parcels_of(const Station& station, const BucketSpec& bucket, int owners,
                               int summed_ranks) {
  const Arrangement& arrangement = station.arrangement;
  std::vector<Parcel> parcels(static_cast<std::size_t>(owners));
  for (std::size_t view = 0; view < bucket.tensors.size(); ++view) {
    const std::size_t tensor = bucket.tensors[view];
    const std::int64_t lane_start = station.ledger.residual_start(tensor) + arrangement.lane(tensor).first;
    const float ceiling =
        native::ceiling_of(station.tensors[tensor].dtype) * static_cast<float>(summed_ranks);
    int state = arrangement.state_starts[tensor];
    for (const Piece& piece : arrangement.pieces[tensor]) {
      Parcel& parcel = parcels[piece.owner];
      const std::int64_t owed = lane_start + piece.first;
      parcel.runs.push_back({piece.elements, owed, state, ceiling});
      parcel.stretches.push_back({view, piece.first, piece.elements, parcel.packed_elements, owed});
      parcel.packed_elements += lane_floats(piece.elements);
      state += native::segments_of(piece.elements);
    }
  }
  return parcels;
}

Leg::Leg(Transport& transport, bool in_node)
    : transport_(transport),
      in_node_(in_node),
      sent_(static_cast<std::size_t>(transport.ranks())),
      received_(sent_.size()) {}

void Leg::add(int rank, ConstView sent, View received) {
  sent_[rank] = sent.as_bytes();
  received_[rank] = received.as_bytes();
  bytes_sent_ += sent_[rank].size;
  reserved_ += sent.bytes() + received.bytes();
}

void Leg::run(Meter& meter, Stream stream) const {
  meter.time(
      Phase::exchange, stream, [&] { transport_.all_to_all(sent_, received_, stream); },
      in_node_ ? Traffic{.in_node_bytes = bytes_sent_} : Traffic{.bytes_sent = bytes_sent_});
}

}  // namespace gradwire
