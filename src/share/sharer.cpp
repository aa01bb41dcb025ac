#include "gradwire/sharer.hpp"

#include <algorithm>
#include <numeric>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "encode/tensors.hpp"
#include "memory/checks.hpp"
#include "share/budget/budgeter.hpp"
#include "share/checkpoint/folder_lock.hpp"
#include "share/internals.hpp"
#include "share/plan/handshake.hpp"
#include "share/scheduler.hpp"
#include "share/type_mix.hpp"

namespace gradwire {
namespace {

using detail::BucketState;

constexpr auto invalid = ErrorCode::invalid_argument;

void refuse_native_settings(const SharerOptions& options) {
  const SharerOptions usual;
  const auto require = [](bool kept, const char* name) {
    if (!kept) fail(invalid, name, " must keep its default with the nd4j codec");
  };
  require(options.bits == usual.bits, "bits");
  require(options.exchange == usual.exchange || options.exchange == Exchange::gather, "exchange");
  require(options.rounding == usual.rounding, "rounding");
  require(options.decay == usual.decay, "decay");
  require(options.step_size == usual.step_size, "step_size");
  require(!options.loss_scale, "loss_scale");
}

void check_setup(std::span<const TensorSpec> tensors, const SharerOptions& options, Device device) {
  check_route_inputs(tensors, options);
  if (options.nd4j) refuse_native_settings(options);
  if (const std::optional<ConstView>& scale = options.loss_scale) {
    if (scale->size != 1 || scale->dtype != DType::float32 || scale->device != device ||
        scale->data == nullptr) {
      fail(invalid, "loss_scale must be 1 float32 on ", name_of(device), ", not ", scale->size, " ",
           name_of(scale->dtype), " on ", name_of(scale->device), scale->data == nullptr ? " at null" : "");
    }
  }
}

/// Collective. Checks the arguments, compares them between the ranks, and plans for this group.
std::shared_ptr<const RankPlan> agree_on_plan(const std::shared_ptr<Transport>& transport,
                                              std::span<const TensorSpec> tensors,
                                              const SharerOptions& options) {
  if (!transport) fail(invalid, "the transport is null");
  comm::succeed_or_fail_together(*transport, [&] { check_setup(tensors, options, transport->device()); });
  require_same_setup(*transport, tensors, options);
  return std::make_shared<RankPlan>(transport, tensors, find_nodes(*transport, options.node), options);
}

}  // namespace

struct Sharer::Impl {
  Impl(std::shared_ptr<const RankPlan> first_plan, std::vector<TensorSpec> specs, const SharerOptions& given)
      : plan(std::move(first_plan)),
        device(transport().device()),
        tensors(std::move(specs)),
        options(given),
        timer(device),
        store(options.nd4j ? make_nd4j_store(device, tensors, *options.nd4j, options)
                           : make_native_store(device, tensors, options)),
        overlaps(tensors.size()),
        scheduler(device, *store, tensors.size()) {
    store->follow(*plan);
    begin_budget();
    prepare_whole();
  }

  [[nodiscard]] Transport& transport() const { return *plan->transport; }

  void begin_budget() {
    budgeter.emplace(*plan, tensors, options, *store, timer);
    terms.reset();
    route = budgeter->allotment().route;
  }

  /// Gives the bucket an exchanger for the present budget, unless it has one.
  void prepare(BucketState& bucket) {
    if (terms && bucket.terms.lock() == terms) return;
    scheduler.drain();
    bucket.exchanger.reset();
    if (!terms) {
      const Allotment& now = budgeter->allotment();
      const std::int64_t staged = std::min(now.dense_bytes, Terms::dense_piece * std::int64_t{sizeof(float)});
      terms = std::make_shared<const Terms>(Terms{now, Buffer(device, DType::uint8, staged)});
    }
    bucket.exchanger = store->make_exchanger(bucket.tensors, *terms, timer);
    bucket.terms = terms;
  }

  /// Collective. If the budget has changed, all buckets get new exchangers now, so that their next steps
  /// allocate nothing.
  void follow_budget() {
    const Allotment& now = budgeter->allotment();
    // The notice stays where it is, since C callers point at it.
    route.exchange = now.route.exchange;
    route.across_nodes = now.route.across_nodes;
    route.bytes_sent = now.route.bytes_sent;
    route.in_node_bytes = now.route.in_node_bytes;
    route.shaped = now.route.shaped;
    comm::succeed_or_fail_together(transport(), [&] {
      if (terms && terms->tensor_bits == now.tensor_bits && terms->bits == now.bits) return;
      terms.reset();
      for (const std::weak_ptr<BucketState>& made : buckets) {
        if (const std::shared_ptr<BucketState> bucket = made.lock()) prepare(*bucket);
      }
      if (whole) prepare(*whole);
    });
  }

  /// Collective. A budget for which some rank has no memory is none that `auto` may take.
  void follow_review() {
    while (true) {
      try {
        follow_budget();
        return;
      } catch (const Error& error) {
        if (error.code() != ErrorCode::out_of_memory || !budgeter->give_up_choice()) throw;
      }
    }
  }

  /// Waits until the steps so far are done, on whichever stream they ran.
  void finish_steps(Stream stream) {
    watching_the_group([&] { transport().synchronize(scheduler.stream()); });
    synchronize(stream);
  }

  /// Collective if a review is due.
  void begin_step(Stream stream) {
    if (device.is_cuda() && gpu::is_capturing(device, stream)) budgeter->hold();
    if (budgeter->review_is_due()) {
      const TraceRange range("gradwire review");
      finish_steps(stream);
      budgeter->review(stream);
      follow_review();
    }
    budgeter->first_gradients(stream);
  }

  /// Collective. Takes over what a checkpoint was loaded into.
  void resume(const Snapshot& loaded, bool exact, Stream stream) {
    store->resume(loaded, stream);
    budgeter->resume(loaded, exact);
    follow_budget();
  }

  BucketState& prepare_whole() {
    if (!whole) {
      std::vector<std::size_t> all(tensors.size());
      std::iota(all.begin(), all.end(), 0);
      whole.emplace(store, all, device);
    }
    prepare(*whole);
    return *whole;
  }

  void check_indices(std::span<const std::size_t> indices) const {
    if (indices.empty()) fail(invalid, "a bucket needs at least 1 tensor");
    std::vector<bool> seen(tensors.size());
    for (const std::size_t index : indices) {
      if (index >= tensors.size()) fail(invalid, "there is no tensor ", index, " among ", tensors.size());
      if (seen[index]) fail(invalid, "tensor \"", tensors[index].name, "\" is in the bucket twice");
      seen[index] = true;
    }
  }

  void check_gradients(const BucketState& bucket, std::span<const View> gradients) {
    check_view_count(bucket.tensors.size(), gradients.size(), "gradient");
    for (std::size_t place = 0; place < gradients.size(); ++place) {
      const std::size_t index = bucket.tensors[place];
      check_gradient(tensors[index], gradients[place], device);
      if (scheduler.has_started(index)) {
        fail(invalid, "tensor \"", tensors[index].name, "\" was already started in this step");
      }
    }
    overlaps.refuse_among(gradients, "gradient");
  }

  void require_between_steps(const char* call) const {
    if (scheduler.in_progress()) fail(invalid, call, " cannot come between start and wait");
  }

  /// Throws what earlier steps left behind. A lost peer goes first, since it also leaves stale headers.
  void check_before_step(Stream stream) const {
    transport().check(stream);
    store->check();
  }

  /// The CPU has finished a step when its call returns, so that call can throw what it found.
  void check_finished_step() const {
    if (!device.is_cuda()) store->check();
  }

  /// Runs `work`, and remembers if it tells the caller that the transport has failed.
  template <class Work>
  std::invoke_result_t<Work> watching_the_group(Work work) {
    try {
      return work();
    } catch (const Error& error) {
      group_lost = group_lost || error.code() == ErrorCode::transport || error.code() == ErrorCode::timeout;
      throw;
    }
  }

  void synchronize(Stream stream) {
    store->settle(stream);
    watching_the_group([&] { transport().synchronize(stream); });
    store->check();
  }

  /// The first call that meets a lost peer throws, so that no one saves a failed step's results unawares.
  void wait_to_read(const char* call, Stream stream) {
    require_between_steps(call);
    if (!group_lost) {
      synchronize(stream);
      return;
    }
    store->settle(stream);
    gradwire::synchronize(device, stream);
  }

  [[nodiscard]] Snapshot snapshot(Stream stream) const {
    Snapshot taken = store->snapshot(stream);
    taken.arrangement = plan->arrangement;
    budgeter->save(taken);
    return taken;
  }

  /// Collective. Waits for `stream`, and gives `work` a snapshot.
  template <class Work>
  auto with_snapshot(const char* call, Stream stream, Work work) {
    require_between_steps(call);
    store->settle(stream);
    return watching_the_group([&] {
      transport().synchronize(stream);
      Snapshot taken;
      comm::succeed_or_fail_together(transport(), [&] {
        store->check();
        taken = snapshot(stream);
      });
      return work(taken);
    });
  }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
    if (found == tensors.end()) fail(invalid, "there is no tensor \"", name, "\"");
    return found - tensors.begin();
  }

  std::shared_ptr<const RankPlan> plan;
  Device device;
  std::vector<TensorSpec> tensors;
  SharerOptions options;
  PhaseTimer timer;
  TypeMix type_mix;
  std::shared_ptr<ResidualStore> store;
  std::optional<budget::Budgeter> budgeter;  ///< It is made anew with each plan.
  std::shared_ptr<const Terms> terms;        ///< It is null from a change of budget until a bucket needs it.
  Route route;
  std::vector<std::weak_ptr<BucketState>> buckets;  ///< Those that the caller has made.
  /// The bucket of average. It is empty from when the caller makes buckets until average needs it again.
  std::optional<BucketState> whole;
  Overlaps overlaps;
  checkpoint::HeldFolders folders;
  /// It is added to the store's count of steps, so that state continues from what was restored.
  std::int64_t earlier_steps = 0;
  bool group_lost = false;
  BucketScheduler scheduler;  ///< It comes last, so that its thread ends first.
};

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

std::vector<std::byte> Sharer::state(Stream stream) {
  impl_->wait_to_read("state", stream);
  return checkpoint::state(impl_->transport(), impl_->earlier_steps + impl_->store->steps(stream),
                           impl_->snapshot(stream));
}

Resumed Sharer::restore(std::span<const std::span<const std::byte>> states, Stream stream) {
  Impl& self = *impl_;
  return self.with_snapshot("restore", stream, [&](Snapshot& snapshot) {
    checkpoint::Restored restored = checkpoint::restore(self.transport(), states, snapshot, *self.store);
    self.resume(snapshot, restored.resumed.exact, stream);
    self.earlier_steps = restored.steps - self.store->steps(stream);
    return std::move(restored.resumed);
  });
}

void Sharer::save(const std::filesystem::path& directory, std::span<const std::byte> attachment,
                  Stream stream) {
  Impl& self = *impl_;
  self.with_snapshot("save", stream, [&](const Snapshot& snapshot) {
    checkpoint::FolderLock lock(self.transport(), directory);
    checkpoint::save(self.transport(), directory, snapshot, attachment);
    self.folders.keep(directory, std::move(lock));
  });
}

std::optional<Resumed> Sharer::load(const std::filesystem::path& directory, Stream stream) {
  Impl& self = *impl_;
  return self.with_snapshot("load", stream, [&](Snapshot& snapshot) {
    checkpoint::FolderLock lock(self.transport(), directory);
    std::optional<Resumed> resumed = checkpoint::load(self.transport(), directory, snapshot, *self.store);
    if (resumed) self.resume(snapshot, resumed->exact, stream);
    self.folders.keep(directory, std::move(lock));
    return resumed;
  });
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

ConstView Sharer::residual(std::string_view name) {
  impl_->require_between_steps("residual");
  return impl_->store->residual(impl_->index_of(name));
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
  return impl_->store->health(stream);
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
    self.budgeter->set(bits, tensors);
    self.follow_budget();
  });
}

void detail::SharerInternals::wait_to_read(Sharer& sharer, Stream stream) {
  sharer.impl_->wait_to_read("reading", stream);
}

void detail::SharerInternals::replan(Sharer& sharer, const std::shared_ptr<Transport>& transport, double bits,
                                     Stream stream) {
  Sharer::Impl& self = *sharer.impl_;
  self.wait_to_read("a new plan", stream);
  SharerOptions options = self.options;
  options.bits = bits;
  const std::shared_ptr<const RankPlan> plan = agree_on_plan(transport, self.tensors, options);
  comm::succeed_or_fail_together(*transport, [&] {
    if (transport->device() != self.device) fail(invalid, "the residuals are on ", name_of(self.device));
    for (std::size_t tensor = 0; !plan->route.shaped && tensor < self.tensors.size(); ++tensor) {
      const OwnedRange had =
          self.plan->route.shaped ? OwnedRange{0, self.tensors[tensor].elements} : self.plan->stripe(tensor);
      const OwnedRange gets = plan->stripe(tensor);
      if (had.elements == 0 ||
          (gets.first <= had.first && gets.first + gets.elements >= had.first + had.elements))
        continue;
      fail(invalid, "under the new plan this rank could not send its residual of \"",
           self.tensors[tensor].name, "\"");
    }
  });
  comm::succeed_or_fail_together(*transport, [&] {
    self.store->follow(*plan);
    self.plan = plan;
    self.options = options;
    self.begin_budget();
    self.group_lost = false;
  });
}

}  // namespace gradwire
