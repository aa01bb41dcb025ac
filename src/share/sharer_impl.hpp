#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "encode/tensors.hpp"
#include "gradwire/sharer.hpp"
#include "memory/checks.hpp"
#include "share/budget/budgeter.hpp"
#include "share/checkpoint/folder_lock.hpp"
#include "share/scheduler.hpp"
#include "share/type_mix.hpp"

namespace gradwire {

/// A Sharer's parts, and the work that its calls have in common.
struct Sharer::Impl {
  using BucketState = detail::BucketState;
  struct Regrouping;

  Impl(std::shared_ptr<const RankPlan> first_plan, std::vector<TensorSpec> specs, const SharerOptions& given)
      : plan(std::move(first_plan)),
        device(transport().device()),
        tensors(std::move(specs)),
        options(given),
        timer(device),
        store(options.nd4j ? make_nd4j_store(device, tensors, *options.nd4j, options)
                           : make_native_store(device, tensors, options)),
        overlaps(tensors.size()),
        inherited_factors(tensors.size(), NAN),
        scheduler(device, *store, tensors.size()) {
    store->follow(*plan);
    budgeter = std::make_unique<budget::Budgeter>(*plan, tensors, options, *store, timer);
    route = budgeter->allotment().route;
    // Packing is for callers with buckets, for whom the scratch of one that has all tensors may not fit.
    if (!options.pack_residuals) prepare_whole();
  }

  [[nodiscard]] Transport& transport() const { return *plan->transport; }

  [[nodiscard]] StepId id_of(std::int64_t step) const {
    return step > inherited.number ? StepId{plan->group, step} : inherited;
  }

  void drop_exchangers() {
    terms.reset();
    for (const std::weak_ptr<BucketState>& made : buckets) {
      if (const std::shared_ptr<BucketState> bucket = made.lock()) bucket->exchanger.reset();
    }
    if (whole) whole->exchanger.reset();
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

  /// The caller's buckets by their elements, in the order in which they all come to share the first one's
  /// scratch.
  [[nodiscard]] auto largest_first() const {
    std::multimap<std::int64_t, std::shared_ptr<BucketState>, std::greater<>> by_size;
    for (const std::weak_ptr<BucketState>& made : buckets) {
      const std::shared_ptr<BucketState> bucket = made.lock();
      if (!bucket) continue;
      std::int64_t elements = 0;
      for (const std::size_t tensor : bucket->tensors) elements += tensors[tensor].elements;
      by_size.emplace(elements, bucket);
    }
    return by_size;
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
      scheduler.drain();
      drop_exchangers();
      if (whole) prepare(*whole);
      for (const auto& [elements, bucket] : largest_first()) prepare(*bucket);
    });
  }

  /// Collective. A budget for which some rank has no memory is none that `auto` may take.
  void follow_review() {
    while (true) {
      std::optional<Error> shortage;
      try {
        follow_budget();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::out_of_memory) throw;
        shortage = error;
      }
      if (!budgeter->on_any_shard(shortage.has_value())) return;
      if (budgeter->give_up_choice()) continue;
      fail(ErrorCode::out_of_memory,
           shortage ? shortage->what() : "another shard has no memory for its messages");
    }
  }

  void wait_for_buckets() {
    watching_the_group([&] { transport().synchronize(scheduler.stream()); });
  }

  /// Waits until the steps so far are done, on whichever stream they ran.
  void finish_steps(Stream stream) {
    wait_for_buckets();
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
    if (transport().progress() == Progress::queued) ++unconfirmed_steps;
  }

  /// Collective. Takes over what a checkpoint was loaded into.
  void resume(const Snapshot& loaded, bool exact, Stream stream) {
    store->resume(loaded, stream);
    inherited = {StepId::checkpoint, store->steps(stream)};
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
    if (indices.empty()) fail(ErrorCode::invalid_argument, "a bucket needs at least 1 tensor");
    std::vector<bool> seen(tensors.size());
    for (const std::size_t index : indices) {
      if (index >= tensors.size())
        fail(ErrorCode::invalid_argument, "there is no tensor ", index, " among ", tensors.size());
      if (seen[index])
        fail(ErrorCode::invalid_argument, "tensor \"", tensors[index].name, "\" is in the bucket twice");
      seen[index] = true;
    }
  }

  void check_gradients(const BucketState& bucket, std::span<const View> gradients) {
    check_view_count(bucket.tensors.size(), gradients.size(), "gradient");
    for (std::size_t place = 0; place < gradients.size(); ++place) {
      const std::size_t index = bucket.tensors[place];
      check_gradient(tensors[index], gradients[place], device);
      if (scheduler.has_started(index)) {
        fail(ErrorCode::invalid_argument, "tensor \"", tensors[index].name,
             "\" was already started in this step");
      }
    }
    overlaps.refuse_among(gradients, "gradient");
  }

  void require_between_steps(const char* call) const {
    if (scheduler.in_progress())
      fail(ErrorCode::invalid_argument, call, " cannot come between start and wait");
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
    if (between_groups) fail(ErrorCode::transport, "the last regroup failed, so the Sharer needs another");
    try {
      return work();
    } catch (const Error& error) {
      group_lost = group_lost || error.code() == ErrorCode::transport || error.code() == ErrorCode::timeout;
      step_is_spoiled = step_is_spoiled || (group_lost && scheduler.in_progress());
      throw;
    }
  }

  /// Waits for the steps on `stream`, which then can no longer turn out to have failed.
  void confirm_steps(Stream stream) {
    watching_the_group([&] { transport().synchronize(stream); });
    unconfirmed_steps = 0;
  }

  void synchronize(Stream stream) {
    store->settle(stream);
    confirm_steps(stream);
    store->check();
  }

  /// The first call that meets a lost peer throws, so that no one saves a failed step's results unawares.
  void wait_to_read(const char* call, Stream stream) {
    require_between_steps(call);
    // Reading packed residuals overwrites the buckets' scratch, so no bucket may still be running.
    if (!group_lost) {
      finish_steps(stream);
      return;
    }
    gradwire::synchronize(device, scheduler.stream());
    store->settle(stream);
    gradwire::synchronize(device, stream);
  }

  [[nodiscard]] Snapshot snapshot(Stream stream) const {
    Snapshot taken = store->snapshot(stream);
    taken.arrangement = plan->arrangement;
    budgeter->save(taken);
    return taken;
  }

  /// Collective. Waits for the steps so far, and gives `work` a snapshot.
  template <class Work>
  auto with_snapshot(const char* call, Stream stream, Work work) {
    require_between_steps(call);
    wait_for_buckets();
    store->settle(stream);
    confirm_steps(stream);
    return watching_the_group([&] {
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
    if (found == tensors.end()) fail(ErrorCode::invalid_argument, "there is no tensor \"", name, "\"");
    return found - tensors.begin();
  }

  std::shared_ptr<const RankPlan> plan;
  Device device;
  std::vector<TensorSpec> tensors;
  SharerOptions options;
  PhaseTimer timer;
  TypeMix type_mix;
  std::shared_ptr<ResidualStore> store;
  std::unique_ptr<budget::Budgeter> budgeter;  ///< It is made anew with each plan.
  std::shared_ptr<const Terms> terms;  ///< It is null from a change of budget until a bucket needs it.
  Route route;
  std::vector<std::weak_ptr<BucketState>> buckets;  ///< Those that the caller has made.
  /// The bucket of average. It is empty from when the caller makes buckets until average needs it again.
  std::optional<BucketState> whole;
  Overlaps overlaps;
  checkpoint::HeldFolders folders;
  /// It is added to the store's count of steps, so that state continues from what was restored.
  std::int64_t earlier_steps = 0;
  StepId inherited;  ///< The last step before this group's first, or before its last resume.
  std::vector<float> inherited_factors;  ///< Those with which that step's results were used.
  std::int64_t unconfirmed_steps = 0;  ///< Steps that were only queued, and may yet turn out to have failed.
  bool step_is_spoiled = false;        ///< The transport failed between two of the last step's buckets.
  bool group_lost = false;
  bool between_groups = false;  ///< A regroup has failed, and the ranks may have different plans.
  BucketScheduler scheduler;    ///< It comes last, so that its thread ends first.
};

}  // namespace gradwire
