#include "gradwire/sharer.hpp"

#include "share/internals.hpp"
#include "share/plan/handshake.hpp"
#include "share/plan/setup.hpp"
#include "share/sharer_impl.hpp"

namespace gradwire {
namespace {

using detail::BucketState;

constexpr auto invalid = ErrorCode::invalid_argument;

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the plan shares the transport.
Sharer::Sharer(std::shared_ptr<Transport> transport, std::vector<TensorSpec> tensors,
               const SharerOptions& options) {
  const std::shared_ptr<const RankPlan> plan = agree_on_plan(transport, tensors, options);
  comm::succeed_or_fail_together(*transport,
                                 [&] { impl_ = std::make_unique<Impl>(plan, std::move(tensors), options); });
}

Sharer::Sharer(Sharer&&) noexcept = default;
Sharer& Sharer::operator=(Sharer&&) noexcept = default;
Sharer::~Sharer() = default;

void Sharer::average(std::span<const View> gradients, Stream stream) {
  Impl& self = *impl_;
  self.require_between_steps("average");
  BucketState& whole = self.prepare_whole();
  self.check_gradients(whole, gradients);
  self.type_mix.add(gradients);
  self.watching_the_group([&] {
    self.check_before_step(stream);
    self.begin_step(stream);
    self.budgeter->last_gradients(stream);
    self.store->begin_step(stream);
    try {
      whole.exchanger->run(gradients, stream);
    } catch (...) {
      self.store->abandon_step(stream);
      throw;
    }
    self.store->end_step(stream);
    self.budgeter->results(stream);
  });
  self.check_finished_step();
}

Bucket Sharer::bucket(std::span<const std::size_t> tensors) {
  Impl& self = *impl_;
  std::shared_ptr<BucketState> bucket;
  self.watching_the_group([&] {
    self.scheduler.drain();
    comm::succeed_or_fail_together(self.transport(), [&] { self.check_indices(tensors); });
    require_same_bucket(self.transport(), tensors);
    self.whole.reset();
    comm::succeed_or_fail_together(self.transport(), [&] {
      bucket = std::make_shared<BucketState>(self.store, tensors, self.device);
      self.prepare(*bucket);
      std::erase_if(self.buckets, [](const std::weak_ptr<BucketState>& made) { return made.expired(); });
      self.buckets.push_back(bucket);
    });
  });
  return Bucket(std::move(bucket));
}

void Sharer::start(const Bucket& bucket, std::span<const View> gradients, Stream stream) {
  Impl& self = *impl_;
  if (!bucket.state_ || bucket.state_->store.lock() != self.store) {
    fail(invalid, "the bucket belongs to another Sharer, or was moved from");
  }
  self.check_gradients(*bucket.state_, gradients);
  self.type_mix.add(gradients);
  self.watching_the_group([&] {
    // The caller's stream need not suit the transport, since the collectives use the scheduler's.
    if (!self.scheduler.in_progress()) {
      self.check_before_step(nullptr);
      self.begin_step(stream);
    }
    self.prepare(*bucket.state_);
    self.scheduler.start(bucket.state_, gradients, self.transport().progress(), stream);
  });
}

void Sharer::collect(Stream stream) {
  const TraceRange range("gradwire wait");
  Impl& self = *impl_;
  // A caller that is blocked here hides none of this time.
  const bool blocks = self.scheduler.in_progress() && self.transport().progress() != Progress::queued;
  if (blocks) self.budgeter->last_gradients(stream);
  self.watching_the_group([&] { self.scheduler.collect(stream); });
  if (blocks) self.budgeter->early_results(stream);
}

void Sharer::wait(Stream stream) {
  const TraceRange range("gradwire wait");
  Impl& self = *impl_;
  if (self.scheduler.in_progress()) {
    self.budgeter->last_gradients(stream);
    self.watching_the_group([&] { self.scheduler.finish(stream); });
    self.budgeter->results(stream);
  }
  self.check_finished_step();
}

void Sharer::synchronize(Stream stream) {
  impl_->require_between_steps("synchronize");
  impl_->synchronize(stream);
}

void Sharer::set_bits(double bits, Stream stream) {
  detail::SharerInternals::set_bits(*this, bits, stream, [] { return std::vector<std::size_t>{}; });
}

void Sharer::set_bits(double bits, std::span<const std::string> names, Stream stream) {
  detail::SharerInternals::set_bits(*this, bits, stream, [&] {
    if (names.empty()) fail(invalid, "the list of names is empty");
    std::vector<std::size_t> indices;
    for (const std::string& name : names) indices.push_back(impl_->index_of(name));
    return indices;
  });
}

void Sharer::choose_with(std::shared_ptr<Transport> shards) {
  impl_->require_between_steps("choose_with");
  if (!shards) fail(invalid, "the transport is null");
  impl_->budgeter->choose_with(std::move(shards));
}

void Sharer::applied(ConstView factors, Stream stream) {
  impl_->require_between_steps("applied");
  const auto tensors = std::ssize(impl_->tensors);
  if (factors.dtype != DType::float32 || (factors.size != 1 && factors.size != tensors)) {
    fail(invalid, "applied takes 1 float32 or one for each of the ", tensors, " tensors, not ", factors.size,
         " ", name_of(factors.dtype));
  }
  check_memory(factors, impl_->device, "the view of the factors");
  impl_->store->applied(factors, stream);
}

void Sharer::applied(float factor, Stream stream) {
  impl_->require_between_steps("applied");
  impl_->store->applied(factor, stream);
}

void Sharer::roll_back(Stream stream) {
  impl_->require_between_steps("roll_back");
  impl_->store->roll_back(stream);
}

void Sharer::give_back(std::string_view name, ConstView result, Stream stream) {
  impl_->require_between_steps("give_back");
  const std::size_t index = impl_->index_of(name);
  check_tensor_view(impl_->tensors[index], result, impl_->device, "result");
  impl_->store->give_back(index, result, stream);
  impl_->budgeter->wake();
}

const Route& Sharer::route() const { return impl_->route; }

const Budget& Sharer::budget() const { return impl_->budgeter->budget(); }

Shard Sharer::shard(std::string_view name, int rank) const {
  const std::size_t index = impl_->index_of(name);
  const int ranks = impl_->transport().ranks();
  if (rank < 0 || rank >= ranks) fail(invalid, "there is no rank ", rank, " among ", ranks);
  if (route().exchange != Exchange::reduce_scatter) return {0, impl_->tensors[index].elements};
  const OwnedRange owned = range_of(impl_->plan->shards[index], rank);
  return {owned.first, owned.elements};
}

ConstView Sharer::residual(std::string_view name, Stream stream) {
  impl_->require_between_steps("residual");
  if (impl_->options.pack_residuals) impl_->wait_to_read("residual", stream);
  return impl_->store->residual(impl_->index_of(name), stream);
}

ConstView Sharer::dropped(std::string_view name) {
  impl_->require_between_steps("dropped");
  return impl_->store->dropped(impl_->index_of(name));
}

std::vector<float> Sharer::usual_factors(Stream stream) {
  impl_->wait_to_read("usual_factors", stream);
  return impl_->store->usual_factors(stream);
}

SharerStats Sharer::stats(Stream stream) {
  impl_->wait_to_read("stats", stream);
  SharerStats stats = impl_->timer.read(impl_->transport().ranks(), stream);
  stats.dense_own_type_bytes = impl_->type_mix.in_own_types(stats.dense_bytes);
  impl_->store->report(stats, stream);
  if (route().exchange == Exchange::dense) stats.codec.density = 1;
  return stats;
}

Health Sharer::health(Stream stream) {
  impl_->wait_to_read("health", stream);
  if (!impl_->route.shaped) {
    fail(ErrorCode::invalid_argument,
         "health is measured while gradients are shaped, and this Sharer's route is not shaped");
  }
  return impl_->store->health(impl_->budgeter->allotment().tensor_bits, stream);
}

void detail::SharerInternals::set_bits(Sharer& sharer, double bits, Stream stream,
                                       const std::function<std::vector<std::size_t>()>& find) {
  Sharer::Impl& self = *sharer.impl_;
  self.require_between_steps("set_bits");
  self.finish_steps(stream);
  self.watching_the_group([&] {
    std::vector<std::size_t> tensors;
    comm::succeed_or_fail_together(self.transport(), [&] {
      tensors = find();
      self.budgeter->check(bits, tensors);
    });
    self.budgeter->set(bits, tensors, stream);
    self.follow_budget();
  });
}

void detail::SharerInternals::wait_to_read(Sharer& sharer, Stream stream) {
  sharer.impl_->wait_to_read("reading", stream);
}

}  // namespace gradwire
