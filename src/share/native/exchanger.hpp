#pragma once

// The native codec's exchangers, and the parts that they are made of.

#include <optional>

#include "share/native/bucket_residuals.hpp"

namespace gradwire {

/// What an exchanger works with, for the tensors of one bucket that are rounded or for those that are not.
struct ExchangeContext {
  ExchangeContext(const NativeStore& of_store, const BucketResiduals& of_residuals, const RankPlan& of_plan,
                  const Terms& of_terms, PhaseTimer& of_timer, std::vector<std::size_t> indices);

  [[nodiscard]] Transport& transport() const { return *plan.transport; }
  [[nodiscard]] Device device() const { return transport().device(); }
  [[nodiscard]] float mean_weight() const { return 1.0F / static_cast<float>(transport().ranks()); }

  const NativeStore& store;
  const BucketResiduals& residuals;
  const RankPlan& plan;
  const Terms& terms;
  PhaseTimer& timer;
  std::vector<std::size_t> tensors;
  std::vector<std::size_t> coded;  ///< The index in Allotment::coded of each view that is exchanged.
  std::int64_t elements = 0;
  std::uint64_t hash;  ///< It covers the tensors' names, lengths and budgets.
};

/// The exchanger for the plan's route.
std::unique_ptr<Exchanger> make_native_exchanger(const NativeStore& store, const RankPlan& plan,
                                                 const Terms& terms, PhaseTimer& timer,
                                                 std::span<const std::size_t> tensors);

// These exchangers only move data, and make_native_exchanger wraps them. The context must outlive them.
// Sharded takes views of this rank's stripe, and also serves reduce_scatter.
std::unique_ptr<Exchanger> make_sharded(const ExchangeContext& context);
std::unique_ptr<Exchanger> make_two_level(const ExchangeContext& context,
                                          std::unique_ptr<Exchanger> across_nodes);
std::unique_ptr<Exchanger> make_dense(const ExchangeContext& context);

/// A bucket's shards that one owner sums. The view ranges count from the start of this rank's stripe.
struct OwnerShards {
  std::vector<native::CodedRange> coded;
  std::vector<ViewRange> ranges;
  std::int64_t flat_elements = 0;
};

/// Gives each owner's shards. Each value that is encoded is a sum over `summed_ranks`.
[[nodiscard]] std::vector<OwnerShards> shards_by_owner(const ExchangeContext& context, int owners,
                                                       int summed_ranks);

/// One all-to-all between fixed buffers.
class AllToAll {
 public:
  AllToAll(const ExchangeContext& context, bool in_node);

  void add(int rank, ConstView sent, View received);
  /// Call it once all peers are added.
  void reserve() const { context_.transport().reserve(reserved_); }
  void run(Stream stream) const;

 private:
  const ExchangeContext& context_;
  bool in_node_;
  std::vector<ConstView> sent_;
  std::vector<View> received_;
  std::int64_t bytes_sent_ = 0;
  std::size_t reserved_ = 0;
};

/// Tells the device where the header, or the stamp, of each rank of a group lies.
template <class Header>
class PeerHeaders {
 public:
  PeerHeaders() = default;
  /// `place_of(member)` is a view that starts with that member's header.
  template <class PlaceOf>
  PeerHeaders(const ExchangeContext& context, const Subgroup& group, PlaceOf place_of)
      : ranks_(place_records(group.ranks, context.device())),
        sink_{records_in<int>(ranks_), context.store.status(), context.store.faults()} {
    std::vector<Header*> places(group.ranks.size());
    for (int member = 0; member < group.size(); ++member) {
      places[member] = static_cast<Header*>(place_of(member).data);
    }
    places_ = place_records(places, context.device());
  }

  [[nodiscard]] Header* const* places() const { return records_in<Header*>(places_); }
  [[nodiscard]] FaultSink sink() const { return sink_; }

 private:
  Buffer ranks_;
  Buffer places_;
  FaultSink sink_{};
};

/// One trip of encoded messages among the ranks that share a stripe: encode, send, check the headers, decode.
/// Every rank sends every other at least a header, so all learn of a bucket that is not finite.
class CodedLeg {
 public:
  enum class Pattern : std::uint8_t {
    all_gather,   ///< Every rank encodes its whole stripe, and decodes the sum of all messages.
    to_owners,    ///< A rank encodes the shards of the others, and decodes the sum of theirs for its own.
    from_owners,  ///< A rank encodes its own shards, and decodes all shards.
  };

  CodedLeg(const ExchangeContext& context, Pattern pattern, const std::vector<OwnerShards>& by_owner,
           double bits);

  /// There is a view for each range that is encoded, and for each that is decoded.
  void run(std::span<const ConstView> inputs, std::span<const View> results, float scale, Stream stream);

 private:
  [[nodiscard]] View message_to(int member) const;
  [[nodiscard]] View message_from(int member) const;
  void connect_directly();
  void connect_through_relays();

  const ExchangeContext& context_;
  const Subgroup& group_;
  Pattern pattern_;
  std::shared_ptr<native::MessageCoder> encoder_;
  std::shared_ptr<native::MessageCoder> decoder_;
  Buffer received_;
  Buffer encoded_;  ///< It is a part of `received_`, except on the way to the owners.
  PeerHeaders<native::MessageHeader> sent_headers_;
  PeerHeaders<native::MessageHeader> received_headers_;
  std::vector<AllToAll> hops_;  ///< There are none where the transport's all_gather serves.
};

}  // namespace gradwire
