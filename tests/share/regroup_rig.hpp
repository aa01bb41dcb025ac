#pragma once

#include "share/sharer_rig.hpp"
#include "support/forwarding_transport.hpp"

// A job that loses and gains ranks, and its ledger.
namespace gradwire::test {

/// Fails at a chosen collective, as a transport does that loses a peer.
class Doomed final : public ForwardingTransport {
 public:
  enum class When : std::uint8_t { before_sending, after_sending };

  /// One that `is_late` behaves like NCCL: its collectives return, and a later call throws.
  explicit Doomed(std::shared_ptr<Transport> inner, bool is_late = false)
      : ForwardingTransport(std::move(inner)), is_late_(is_late) {}

  /// So many collectives still succeed.
  void fail_after(int collectives, When when) {
    fatal_ = calls + collectives;
    when_ = when;
  }

  [[nodiscard]] Progress progress() const override {
    return is_late_ ? Progress::queued : ForwardingTransport::progress();
  }
  void check(Stream stream) override {
    throw_if_failed();
    ForwardingTransport::check(stream);
  }
  void synchronize(Stream stream) override {
    throw_if_failed();
    ForwardingTransport::synchronize(stream);
  }
  void all_gather(View data, Stream stream) override {
    run([&] { ForwardingTransport::all_gather(data, stream); });
    if (has_failed_ && leaves_garbage) zero(data, stream);
  }
  void all_reduce(View data, Stream stream) override {
    run([&] { ForwardingTransport::all_reduce(data, stream); });
  }
  void all_to_all(std::span<const ConstView> sent, std::span<const View> received, Stream stream) override {
    run([&] { ForwardingTransport::all_to_all(sent, received, stream); });
  }
  void all_gather_host(View data) override {
    run([&] { ForwardingTransport::all_gather_host(data); });
    throw_if_failed();
  }

  int calls = 0;
  bool leaves_garbage = false;

 private:
  void run(const std::function<void()>& collective) {
    throw_if_failed();
    has_failed_ = calls++ == fatal_;
    if (!has_failed_ || when_ == When::after_sending) collective();
    if (!is_late_) throw_if_failed();
  }

  void throw_if_failed() const {
    if (has_failed_) throw Error(ErrorCode::transport, "a peer was lost");
  }

  bool is_late_;
  bool has_failed_ = false;
  int fatal_ = -1;
  When when_{};
};

inline constexpr int victim = 1;

/// One rank of a job whose members change. The ledger's sums go over all ranks of `world`, members or not.
struct Job {
  Job(Transport& all, Stream of_rank, const SharerOptions& given, bool late = false, bool tracks = true)
      : world(all), stream(of_rank), options(given), is_late(late), source(Pattern::gaussian, all) {
    options.threads = 1;
    options.track_dropped = tracks;
    options.rebalance = false;  // So all steps have equally many collectives.
    connect(true);
    make_rig(transport);
    owed.resize(rig->size());
  }

  /// Collective over the world.
  void connect(bool is_member, Seconds timeout = test_timeout) {
    const std::shared_ptr<Transport> inner = launcher().split(world, is_member, timeout);
    transport = is_member ? std::make_shared<Doomed>(inner, is_late) : nullptr;
  }

  /// Collective over the world. Only members get a report.
  Regrouped regroup(bool is_member, RegroupOptions how = {}) {
    connect(is_member);
    return is_member ? rig->sharer.regroup(transport, how, stream) : Regrouped{};
  }

  void make_rig(Peer over) {
    rig.emplace(over, stream,
                std::vector<TensorSpec>{{"embedding", (5 * 8192) + 237},
                                        {"none", 0},
                                        {"weight", 67 * 73, DType::float32, {67, 73}},
                                        {"bias", 13}},
                options);
    rig->group(options.nd4j ? Grouping{{0, 1, 2, 3}} : Grouping{{3, 1}, {0}, {2}});
  }

  /// The residuals are lost with the process, which starts again alone.
  void restart() {
    write_off();
    transport.reset();
    make_rig(in_process_transports(1, {world.device()}).front());
  }

  /// Counts the residuals as lost.
  void write_off() { add(owed, held(), -1); }

  /// Draws a gradient, and averages it.
  void try_step() {
    gradient = source.next(rig->size());
    const int before = transport->calls;
    result = rig->result_of(gradient);
    collectives = transport->calls - before;
  }

  void expect_step_to_fail() {
    EXPECT_THAT([&] { try_step(); }, testing::Throws<Error>());
  }

  /// Uses the result, and enters it for this rank and for those that have `missed` it.
  void use(float factor, int missed = 0) {
    if (!options.nd4j && options.rollback) rig->sharer.applied(factor, stream);
    add(owed, gradient, factor);
    const int shares = options.exchange == Exchange::reduce_scatter ? transport->ranks() : 1 + missed;
    for_own_shards([&](std::size_t index) { owed[index] -= double{factor} * shares * result[index]; });
  }

  void step(float factor = 1) {
    try_step();
    use(options.nd4j || !options.rollback ? 1 : factor);
  }

  void for_own_shards(const std::function<void(std::size_t)>& visit) {
    for (std::size_t tensor = 0; tensor < rig->tensors.size(); ++tensor) {
      const Shard shard = rig->sharer.shard(rig->tensors[tensor].name, transport->rank());
      for (std::int64_t at = 0; at < shard.elements; ++at) visit(rig->start_of(tensor) + shard.first + at);
    }
  }

  /// What the residuals and the dropped sums are worth at their usual factor.
  Floats held() {
    const float usual = rig->sharer.usual_factors(stream).front();
    Floats values = rig->residuals();
    std::ranges::transform(values, options.track_dropped ? rig->dropped() : Floats(values.size()),
                           values.begin(),
                           [&](float left, float lost) { return (usual > 0 ? usual : 1) * (left + lost); });
    return values;
  }

  /// Collective over the world. The mean of what is owed and not held.
  Floats imbalance() {
    std::vector<double> missing = owed;
    add(missing, held(), -1);
    return mean_over_ranks(world, missing, stream);
  }

  /// Collective over the world. Gradients are about 1, and a message that came twice would leave over 0.1.
  void expect_law() {
    const Floats mean = imbalance();
    EXPECT_LT(norm(std::span(mean)) / std::sqrt(mean.size()), options.pack_residuals ? 2e-4 : 1e-5);
  }

  void expect_equal_results() {
    if (options.exchange == Exchange::reduce_scatter) return;
    EXPECT_EQ(count_nan(result), 0);
    EXPECT_TRUE(same_on_all_ranks(world, result));
  }

  static void add(std::vector<double>& sums, const Floats& values, double factor) {
    for (std::size_t index = 0; index < sums.size(); ++index) sums[index] += factor * values[index];
  }

  Transport& world;
  Stream stream;
  SharerOptions options;
  bool is_late;
  Gradients source;
  std::shared_ptr<Doomed> transport;
  std::optional<SharerRig> rig;
  Floats gradient;
  Floats result;
  std::vector<double> owed;  ///< This rank's gradients, less its shares of the results and what it has lost.
  int collectives = 0;       ///< Of the last step that succeeded.
};

/// The other transports find a loss only at their deadline.
inline bool sees_a_loss_at_once(const Transport& transport) { return transport.name() == "in-process"; }

/// NCCL takes a second or so to start.
inline bool starts_slowly(const Transport& transport) { return transport.name() == "nccl"; }

/// All ranks regroup, on a transport that will not wait long for a lost one.
inline void gather_for_a_loss(Job& job) {
  const Seconds brief(starts_slowly(job.world) ? 6 : 4);
  job.connect(true, sees_a_loss_at_once(job.world) ? test_timeout : brief);
  job.rig->sharer.regroup(job.transport, {}, job.stream);
}

/// The transports of those that stay really fail, and they regroup. The others restart.
inline Regrouped lose_in_mid_step(Job& job, bool stays) {
  if (!stays)
    job.transport->fail_after(job.options.nd4j ? 0 : job.collectives / 2, Doomed::When::before_sending);
  job.expect_step_to_fail();
  // Ending an NCCL communicator may wait for the peers, so there the lost rank only falls silent.
  const std::shared_ptr<Transport> silent = job.world.name() == "nccl" ? job.transport : nullptr;
  if (!stays) job.restart();
  return job.regroup(stays);
}

/// regroup_test.cpp instantiates it.
using Regroups = RanksTest;

}  // namespace gradwire::test
