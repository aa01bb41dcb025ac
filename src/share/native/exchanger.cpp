#include "share/native/exchanger.hpp"

#include "core/hash.hpp"
#include "share/native/plain_sum.hpp"

namespace gradwire {
namespace {

/// Every rank decodes every message, in rank order, and so gets the same bits.
class Gather final : public Exchanger {
 public:
  Gather(const ExchangeContext& context, const std::vector<OwnerShards>& whole)
      : mean_weight_(context.mean_weight()),
        ranges_(whole.front().ranges),
        leg_(context, CodedLeg::Pattern::all_gather, whole, context.terms.bits),
        inputs_(ranges_.size()),
        results_(ranges_.size()) {}

  void run(std::span<const View> gradients, Stream stream) override {
    for (std::size_t index = 0; index < ranges_.size(); ++index) {
      inputs_[index] = results_[index] = ranges_[index].in(gradients);
    }
    leg_.run(inputs_, results_, mean_weight_, stream);
  }

 private:
  float mean_weight_;
  std::vector<ViewRange> ranges_;
  CodedLeg leg_;
  std::vector<ConstView> inputs_;
  std::vector<View> results_;
};

std::unique_ptr<Exchanger> make_for_route(const ExchangeContext& context) {
  const Route& route = context.plan.route;
  if (route.exchange == Exchange::dense) return make_dense(context);
  std::unique_ptr<Exchanger> across =
      route.across_nodes == Exchange::gather
          ? std::make_unique<Gather>(context, shards_by_owner(context, 1, context.plan.node.size()))
          : make_sharded(context);
  return route.exchange == Exchange::two_level ? make_two_level(context, std::move(across))
                                               : std::move(across);
}

/// Sums a bucket's dense tensors, and runs the route's exchange for the others, inside the shaping if there
/// is any. Then it has the store note whether the bucket was finite.
class NativeExchanger final : public Exchanger {
 public:
  NativeExchanger(const NativeStore& store, const RankPlan& plan, const Terms& terms, PhaseTimer& timer,
                  std::span<const std::size_t> tensors)
      : residuals_(store, tensors),
        routed_(store, residuals_, plan, terms, timer, tensors, false),
        dense_(store, residuals_, plan, terms, timer, tensors, true) {
    const ExchangeContext& context = routed_.context;
    const std::vector<std::int32_t> indices(tensors.begin(), tensors.end());
    tensors_ = Buffer::copy_of(view_of(indices), context.device());
    if (!dense_.places.empty()) plain_sum_.emplace(dense_.context);
    if (plain_sum_ && routed_.places.empty()) return;
    inner_ = make_for_route(context);
    if (plan.route.shaped) stage_ = residuals_.make_stage(context.tensors);
  }

  void run(std::span<const View> gradients, Stream stream) override {
    const ExchangeContext& context = routed_.context;
    const TraceRange range = context.timer.begin_bucket(context.elements + dense_.context.elements, stream);
    const std::span<const View> dense = dense_.pick(gradients);
    const std::span<const View> routed = routed_.pick(gradients);
    residuals_.open(stream);
    bool is_split = false;
    try {
      if (plain_sum_) plain_sum_->run(dense, stream);
      const std::span<const View> coded = stage_ ? stage_->split(routed, stream) : routed;
      is_split = stage_.has_value();
      if (inner_) inner_->run(coded, stream);
    } catch (const Error&) {
      // A peer may have had all of this rank's messages, and then a regroup needs what they have left behind.
      if (stage_ && is_split) stage_->restore(stream);
      residuals_.close(stream);
      throw;
    }
    context.timer.time(Phase::decode, stream, [&] {
      if (stage_) stage_->join(stream);
      if (plain_sum_) plain_sum_->finish(dense, stream);
      residuals_.close(stream);
    });
    context.store.end_bucket(tensors_.view(), stream);
  }

 private:
  /// The bucket's tensors that travel one way.
  struct Part {
    Part(const NativeStore& store, const BucketResiduals& residuals, const RankPlan& plan, const Terms& terms,
         PhaseTimer& timer, std::span<const std::size_t> tensors, bool dense)
        : context(store, residuals, plan, terms, timer, select(terms, tensors, dense)),
          views(places.size()) {}

    std::vector<std::size_t> select(const Terms& terms, std::span<const std::size_t> tensors, bool dense) {
      std::vector<std::size_t> selected;
      for (std::size_t place = 0; place < tensors.size(); ++place) {
        // The dense exchange has no coded tensors, and is a route like the others.
        if (dense != (!terms.coded.empty() && terms.coded[tensors[place]].is_dense)) continue;
        places.push_back(place);
        selected.push_back(tensors[place]);
      }
      return selected;
    }

    std::span<const View> pick(std::span<const View> gradients) {
      std::ranges::transform(places, views.begin(), [&](std::size_t place) { return gradients[place]; });
      return views;
    }

    std::vector<std::size_t> places;  ///< In the bucket. It comes first, since `context` is made from it.
    ExchangeContext context;
    std::vector<View> views;
  };

  BucketResiduals residuals_;
  Part routed_;
  Part dense_;
  std::optional<PlainSum> plain_sum_;
  std::unique_ptr<Exchanger> inner_;
  std::optional<shaping::Stage> stage_;
  Buffer tensors_;
};

View message_in(const Buffer& messages, const native::MessageCoder& coder, int owner) {
  const std::vector<std::int64_t>& starts = coder.layout().message_starts;
  return messages.view().slice(starts[owner], starts[owner + 1] - starts[owner]);
}

}  // namespace

std::unique_ptr<Exchanger> make_native_exchanger(const NativeStore& store, const RankPlan& plan,
                                                 const Terms& terms, PhaseTimer& timer,
                                                 std::span<const std::size_t> tensors) {
  return std::make_unique<NativeExchanger>(store, plan, terms, timer, tensors);
}

ExchangeContext::ExchangeContext(const NativeStore& of_store, const BucketResiduals& of_residuals,
                                 const RankPlan& of_plan, const Terms& of_terms, PhaseTimer& of_timer,
                                 std::vector<std::size_t> indices)
    : store(of_store),
      residuals(of_residuals),
      plan(of_plan),
      terms(of_terms),
      timer(of_timer),
      tensors(std::move(indices)),
      coded(tensors),
      hash(empty_hash) {
  for (const std::size_t index : tensors) {
    const TensorSpec& tensor = store.tensor(index);
    elements += tensor.elements;
    hash = hash_in<std::int64_t>(hash_in<char>(hash, tensor.name), {&tensor.elements, 1});
    hash = hash_in<double>(hash, {&terms.tensor_bits[index], 1});
    if (plan.route.shaped) coded.push_back(terms.tensor_bits.size() + index);
  }
}

std::vector<OwnerShards> shards_by_owner(const ExchangeContext& context, int owners, int summed_ranks) {
  const RankPlan& plan = context.plan;
  std::vector<OwnerShards> by_owner(static_cast<std::size_t>(owners));
  for (std::size_t view = 0; view < context.coded.size(); ++view) {
    const std::size_t tensor = context.coded[view];
    const CodedTensor& coded = context.terms.coded[tensor];
    const std::int64_t stripe_start = context.residuals.start(tensor) + plan.stripe(tensor).first;
    const float ceiling = native::ceiling_of(coded.dtype) * static_cast<float>(summed_ranks);
    int history = plan.first_histories[tensor];
    for (const OwnedRange& shard : plan.shards[tensor]) {
      OwnerShards& shards = by_owner[shard.owner];
      const std::int64_t residual_at = stripe_start + shard.first;
      shards.coded.push_back({shard.elements, residual_at, history, ceiling, coded.share, coded.dead_zone});
      shards.ranges.push_back({view, shard.first, shard.elements, shards.flat_elements, residual_at});
      shards.flat_elements += aligned_floats(shard.elements);
      history += native::segments_of(shard.elements);
    }
  }
  return by_owner;
}

AllToAll::AllToAll(const ExchangeContext& context, bool in_node)
    : context_(context),
      in_node_(in_node),
      sent_(static_cast<std::size_t>(context.transport().ranks())),
      received_(sent_.size()) {}

void AllToAll::add(int rank, ConstView sent, View received) {
  sent_[rank] = sent.as_bytes();
  received_[rank] = received.as_bytes();
  bytes_sent_ += sent_[rank].size;
  reserved_ += sent.bytes() + received.bytes();
}

void AllToAll::run(Stream stream) const {
  context_.timer.time(
      Phase::exchange, stream, [&] { context_.transport().all_to_all(sent_, received_, stream); },
      in_node_ ? Traffic{.in_node_bytes = bytes_sent_} : Traffic{.bytes_sent = bytes_sent_});
}

CodedLeg::CodedLeg(const ExchangeContext& context, Pattern pattern, const std::vector<OwnerShards>& by_owner,
                   double bits)
    : context_(context), group_(context.plan.across), pattern_(pattern) {
  std::vector<std::vector<native::CodedRange>> messages(by_owner.size());
  std::ranges::transform(by_owner, messages.begin(), &OwnerShards::coded);
  const auto coder_for = [&](std::span<const std::vector<native::CodedRange>> some) {
    return context.residuals.make_coder(native::Layout(some, bits, context.hash));
  };
  const auto zeros = [&](std::int64_t words) { return Buffer::zeros(context.device(), DType::int32, words); };
  const std::shared_ptr own = coder_for({&messages[pattern == Pattern::all_gather ? 0 : group_.me], 1});
  const std::int64_t words = own->layout().message_words;
  if (pattern == Pattern::all_gather) {
    encoder_ = decoder_ = own;
    received_ = zeros(words * group_.size());
    encoded_ = received_.slice(words * group_.me, words);
  } else if (pattern == Pattern::to_owners) {
    messages[group_.me].clear();  // The message to itself is a bare header.
    encoder_ = coder_for(messages);
    decoder_ = own;
    received_ = zeros(words * (group_.size() - 1));
    encoded_ = zeros(encoder_->layout().message_words);
  } else {
    encoder_ = own;
    decoder_ = coder_for(messages);
    received_ = zeros(decoder_->layout().message_words);
    encoded_ = received_.slice(decoder_->layout().message_starts[group_.me], words);
  }
  sent_headers_ = {context, group_, [&](int member) { return message_to(member); }};
  received_headers_ = {context, group_, [&](int member) { return message_from(member); }};

  if (pattern == Pattern::all_gather && group_.size() == context.transport().ranks()) {
    context.transport().reserve(received_.view().bytes());
  } else if (pattern == Pattern::from_owners && context.terms.relayed) {
    connect_through_relays();
  } else {
    connect_directly();
  }
  for (const AllToAll& hop : hops_) hop.reserve();
}

void CodedLeg::connect_directly() {
  AllToAll& hop = hops_.emplace_back(context_, false);
  for (int member = 0; member < group_.size(); ++member) {
    if (member != group_.me) hop.add(group_.ranks[member], message_to(member), message_from(member));
  }
}

/// Each member is given an equal part of all messages by their owners, and then hands it to the others.
void CodedLeg::connect_through_relays() {
  const std::vector<std::int64_t>& starts = decoder_->layout().message_starts;
  const auto message = [&](int owner) { return Shard{starts[owner], starts[owner + 1] - starts[owner]}; };
  const auto part = [&](int member) { return relayed_part(received_.size(), group_.size(), member); };
  const auto words = [&](Shard range) { return received_.view().slice(range.first, range.elements); };
  AllToAll scatter(context_, false);
  AllToAll gather(context_, false);
  for (int member = 0; member < group_.size(); ++member) {
    if (member == group_.me) continue;
    scatter.add(group_.ranks[member], words(overlap_of(message(group_.me), part(member))),
                words(overlap_of(message(member), part(group_.me))));
    gather.add(group_.ranks[member], words(part(group_.me)), words(part(member)));
  }
  hops_.push_back(std::move(scatter));
  hops_.push_back(std::move(gather));
}

View CodedLeg::message_to(int member) const {
  return pattern_ == Pattern::to_owners ? message_in(encoded_, *encoder_, member) : encoded_.view();
}

View CodedLeg::message_from(int member) const {
  if (member == group_.me) return message_to(member);
  if (pattern_ == Pattern::from_owners) return message_in(received_, *decoder_, member);
  const int place = pattern_ == Pattern::to_owners && member > group_.me ? member - 1 : member;
  return received_.view().slice(place * decoder_->layout().message_words, decoder_->layout().message_words);
}

void CodedLeg::run(std::span<const ConstView> inputs, std::span<const View> results, float scale,
                   Stream stream) {
  const Device device = context_.device();
  const StepStatus* status = context_.store.status();
  const bool to_owners = pattern_ == Pattern::to_owners;
  context_.timer.time(Phase::encode, stream, [&] {
    encoder_->encode(inputs, encoded_.view(), stream);
    launch_op(device, WriteHeaders{to_owners ? group_.size() : 1, sent_headers_.places(), status}, stream);
  });
  for (const AllToAll& hop : hops_) hop.run(stream);
  if (hops_.empty()) {
    context_.timer.time(Phase::exchange, stream,
                        [&] { context_.transport().all_gather(received_.view(), stream); },
                        {.bytes_sent = encoder_->layout().bytes() * (group_.size() - 1)});
  }
  context_.timer.time(Phase::decode, stream, [&] {
    launch_op(
        device,
        CheckHeaders{group_.size(), received_headers_.places(), context_.hash, received_headers_.sink()},
        stream);
    if (received_.size() == 0) {
      for (const View& sum : results) zero(sum, stream);
      return;
    }
    // Owners get real sums even if the bucket is not finite. The next leg then counts them as dropped, once.
    const native::HeaderPolicy headers{.checked_by_caller = true,
                                       .withhold = to_owners ? nullptr : &status->not_finite};
    decoder_->decode(received_.view(), results, scale, headers, stream);
  });
}

}  // namespace gradwire
