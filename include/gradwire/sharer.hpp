#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/codec.hpp"
#include "gradwire/transport.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

enum class Exchange : std::uint8_t {
  automatic,  ///< Whichever of the next four sends least. `dense` for one rank.
  gather,     ///< All-gather the encoded messages, and decode them all.
  sharded,    ///< Each rank sums one shard of the messages, encodes it again, and hands it out.
  /// Float32 inside a node, and across nodes the smaller of gather and sharded. It needs several nodes of
  /// equally many ranks, more than one each; otherwise one level is used, and Route::notice says so.
  two_level,
  dense,  ///< Plain float32 all-reduce.
  /// Like the first half of sharded, for sharded optimizers: a rank gets the mean only in its Sharer::shard
  /// of each gradient, and the rest is left as it was.
  reduce_scatter,
};

/// "auto", "gather", "sharded", "two-level", "dense" or "reduce-scatter".
[[nodiscard]] std::string_view name_of(Exchange exchange);

/// How a rank's threshold follows its sparsity: the words of its last message for each element.
enum class ThresholdPolicy : std::uint8_t {
  fixed,
  adaptive,         ///< Keeps the sparsity from min_sparsity to max_sparsity.
  target_sparsity,  ///< Steers it towards target_sparsity.
};

[[nodiscard]] std::string_view name_of(ThresholdPolicy policy);

/// Sharing in ND4J's threshold and bitmap messages, with ND4J's defaults. The tensors are one flat vector of
/// fewer than 2^31 elements. Only `threshold` may differ between ranks.
struct Nd4jOptions {
  static constexpr double min_threshold = 1e-30;
  static constexpr double max_threshold = 1e30;

  ThresholdPolicy policy = ThresholdPolicy::adaptive;
  double threshold = 1e-4;     ///< The first step's threshold.
  double min_sparsity = 1e-4;  ///< All three are above 0 and under 1/16.
  double max_sparsity = 1e-2;
  double target_sparsity = 1e-3;
  double factor = 0.9659363289248456;  ///< A step multiplies or divides the threshold by it: 0.5 to under 1.
  /// Every clip_period steps, or never if that is 0, the residual is clipped to clip_multiple thresholds. The
  /// excess is counted as dropped.
  double clip_multiple = 5;
  int clip_period = 5;
  bool sum = false;  ///< Give the sum over ranks, as ND4J does, in place of the mean.
};

/// As a budget: gradients travel unrounded and in their own type, through a plain all-reduce.
inline constexpr double dense_bits = std::numeric_limits<double>::infinity();
/// As a budget: the Sharer times its first steps, and takes the most bits that cost no time.
inline constexpr double auto_bits = -1;

/// All but node, track_dropped, threads and pack_residuals must be the same on all ranks. See CodecOptions
/// for the fields that it shares; the dense exchange has no use for bits, guard, rounding, decay and
/// step_size.
struct SharerOptions {
  double bits = 1.0;  ///< A number, dense_bits or auto_bits.
  Exchange exchange = Exchange::automatic;
  bool guard = false;
  Rounding rounding = Rounding::nearest;
  double decay = 1;
  std::optional<double> step_size{};
  /// One float32 on the transport's device, by which the gradients have been multiplied. Each step reads it
  /// there; results keep the factor, and residuals are kept without it. It turns rollback on.
  std::optional<ConstView> loss_scale{};
  /// ND4J's codec in place of the native one, in one bucket. The fields above must then keep their defaults,
  /// but `exchange` may be gather, and the guard has no effect.
  std::optional<Nd4jOptions> nd4j{};
  /// A step in which any bucket is not finite, on any rank, leaves no trace in the residuals or the step
  /// sizes. The caller must then discard all of its results. It costs a second residual.
  bool rollback = true;
  /// Any number that the ranks of one node share. By default ranks with the same Transport::host are a node.
  std::optional<int> node{};
  bool track_dropped = false;
  int threads = 0;
  /// Shapes the rounding to each tensor: by scales for its rows and columns, and by directions that all ranks
  /// share. It needs rollback, 0.1 bit or more, and the defaults of guard, rounding, decay and step_size, and
  /// does not serve reduce_scatter. Route::shaped tells whether it is in use.
  bool shaping = true;
  double least_bits = 1;  ///< The least that auto_bits may take.
  double slack = 0.03;    ///< The share of a step's time that auto_bits may spend on more bits. Above 0.
  /// Moves bits between tensors: large ones pay for small ones, and sparse ones give up room that they leave
  /// empty. It needs the defaults of rounding, decay and step_size.
  bool rebalance = true;
  /// Keeps the residuals and rollback's copy in 16 bits each. Each step then rounds a residual by about 5e-5
  /// of its size. The bucket at work has float32 ones as well, so it saves no memory with `average`, whose
  /// first call allocates them, nor with track_dropped. The dense exchange has no use for it.
  bool pack_residuals = false;
};

/// How a step's gradients travel.
struct Route {
  Exchange exchange = Exchange::dense;      ///< Never automatic.
  Exchange across_nodes = Exchange::dense;  ///< The same, except for two_level.
  std::int64_t bytes_sent = 0;              ///< In a step of one bucket, by the rank that sends most.
  std::int64_t in_node_bytes = 0;           ///< The same for the traffic inside a node; see SharerStats.
  std::string notice;                       ///< Why two levels are not in use, where one might expect them.
  bool shaped = false;                      ///< See SharerOptions::shaping. The dense exchange needs none.
};

/// The bits in force. All ranks have the same.
struct Budget {
  double bits = 0;         ///< Of the tensors that set_bits has not named: a number, or dense_bits.
  bool automatic = false;  ///< The Sharer chooses `bits`.
  bool measuring = false;  ///< It is still trying budgets, and `bits` is the one on trial.
  bool resting = false;    ///< All tensors are dense, and the residuals have drained, so steps skip them.
  std::string reason;      ///< What the Sharer has chosen and why, in one line. Empty if it has not.
  std::vector<double> tensors;  ///< Each tensor's bits.
};

/// The route that a Sharer with the native codec would start on. `nodes` holds SharerOptions::node for each
/// rank.
[[nodiscard]] Route plan_route(std::span<const TensorSpec> tensors, std::span<const int> nodes,
                               const SharerOptions& options);

/// A range of a tensor's elements.
struct Shard {
  std::int64_t first = 0;
  std::int64_t elements = 0;
};

/// What Sharer::load found.
struct Resumed {
  int ranks = 0;       ///< That saved it.
  bool exact = false;  ///< Otherwise each rank got the mean of the saved residuals.
  /// What this rank gave to save, or rank 0 if the number of ranks has changed.
  std::vector<std::byte> attachment;
};

struct RegroupOptions {
  /// This rank gives up its residuals and joins as a newcomer, since its model has been replaced.
  bool afresh = false;
};

/// What Sharer::regroup found. Only `behind` and `fresh` differ between ranks.
struct Regrouped {
  std::int64_t steps = 0;   ///< The group goes on after so many, counted since its first Sharers were made.
  int source = 0;           ///< A rank that has had the results of all those steps.
  bool behind = false;      ///< This rank has not, or has had others. It must take its model from `source`.
  bool any_behind = false;  ///< Some rank is behind.
  bool fresh = false;       ///< This rank's residuals start from zero.
  int lost = 0;             ///< How many ranks of the source's last group have not brought their residuals.
};

/// This rank's totals since construction.
struct SharerStats {
  std::int64_t steps = 0;
  std::int64_t bytes_sent = 0;     ///< Handed to the transport for peers, headers and padding included.
  std::int64_t in_node_bytes = 0;  ///< The float32 legs of two_level, which bytes_sent leaves out.
  std::int64_t dense_bytes = 0;    ///< What a float32 ring all-reduce would have sent.
  double encode_seconds = 0;  ///< The phases as the device saw them. Waiting for peers counts as exchange.
  double exchange_seconds = 0;
  double decode_seconds = 0;
  CodecStats codec;  ///< With the dense exchange the density is 1, and nothing is held back or dropped.
  double nd4j_threshold = 0;           ///< The next step's threshold; 0 with the native codec.
  std::int64_t nd4j_bitmap_steps = 0;  ///< The others sent a list, or nothing.
  /// Like dense_bytes, for an all-reduce in the gradients' own types: half as much for 16-bit ones.
  std::int64_t dense_own_type_bytes = 0;
};

/// How well a tensor's results stand in for its gradients, as this rank sees it. "Recent" is about the last
/// 16 finite steps. All figures are without the loss scale, and 0 until the tensor has had a gradient.
/// A tensor that travels dense is not measured: its figures are 0, and the total leaves it out.
struct TensorHealth {
  double gradient_norm = 0;  ///< The L2 norm of this rank's own last finite gradient.
  /// The recent results' energy over that of this rank's gradients, in the row that is worse than 95% of all.
  /// Averaging alone gives 1/ranks to 1. Well above 1, rounding noise slows an adaptive optimizer there.
  double worst_rows = 0;
  double residual_steps = 0;  ///< The residual's norm over that of a recent gradient.
};

struct Health {
  TensorHealth total;  ///< Norms are over all tensors, and worst_rows is the largest.
  std::vector<TensorHealth> tensors;
};

namespace detail {
struct [[gnu::visibility("hidden")]] BucketState;
struct [[gnu::visibility("hidden")]] SharerInternals;
}  // namespace detail

/// Tensors that travel together, and the memory for their messages. Sharer::bucket makes one.
class Bucket {
 private:
  friend class Sharer;
  explicit Bucket(std::shared_ptr<detail::BucketState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::BucketState> state_;
};

/// Averages gradients over the ranks of a transport, on its device. What a step does not deliver stays in
/// this rank's residual, and a later step delivers it. One thread uses a Sharer at a time.
///
/// With rebalance or auto_bits, a few steps begin with a review of the budget, which waits for the stream and
/// the peers, and may allocate. Once a step has been captured in a CUDA graph there are no more reviews,
/// until set_bits or a resume.
class Sharer {
 public:
  /// Collective. If ranks differ in tensors or settings, or one has a bad argument, all of them throw an
  /// error that names the ranks and the values.
  Sharer(std::shared_ptr<Transport> transport, std::vector<TensorSpec> tensors,
         const SharerOptions& options = {});
  Sharer(Sharer&&) noexcept;
  Sharer& operator=(Sharer&&) noexcept;
  ~Sharer();

  /// Collective, in stream order: one step. Replaces the gradients, given in the order of the tensors, by
  /// their mean over ranks; all ranks get the same bits. If any gradient holds inf or NaN, all become NaN on
  /// all ranks, and the next step is unharmed. But for a review it allocates nothing, and on NCCL does not
  /// wait for the GPU. With ND4J's codec it does wait, until the transport's deadline, so no CUDA graph can
  /// hold it. The gradients may not overlap each other, so list tied weights once.
  void average(std::span<const View> gradients, Stream stream = nullptr);

  /// Collective. Groups the tensors with these indices for start. Residuals belong to tensors, so buckets may
  /// be made at any time and may overlap; with gather and sharded, results do not depend on the grouping.
  /// It frees the memory of average, whose next call allocates it again.
  [[nodiscard]] Bucket bucket(std::span<const std::size_t> tensors);

  /// Collective, in the same order on all ranks. Begins to average a bucket's gradients, given in the
  /// bucket's order, after the work now on `stream`, and returns. Leave them and the transport alone until
  /// wait. A step may start each tensor once; one that it leaves out keeps its residual. NaN spreads over a
  /// bucket.
  void start(const Bucket& bucket, std::span<const View> gradients, Stream stream = nullptr);

  /// Collective. Later work on `stream` sees the results of the buckets started so far, and the step goes on.
  /// It waits as wait does, and an error ends the step.
  void collect(Stream stream = nullptr);

  /// Collective. Ends the step: later work on `stream` sees the results of all started buckets. On NCCL it
  /// does not wait for the GPU. The calls below are for use between steps.
  void wait(Stream stream = nullptr);

  /// Waits for `stream` until the transport's deadline, and throws what went wrong in the steps on it.
  void synchronize(Stream stream = nullptr);

  /// Collective. Waits for `stream`, and sets the budget of all tensors to a number, dense_bits or auto_bits.
  /// Residuals, scales, directions and buckets stay, and so do the exchange and the shards that construction
  /// chose. A bad argument throws on all ranks. Capture CUDA graphs again afterwards.
  void set_bits(double bits, Stream stream = nullptr);
  /// The same for some tensors, which keep exactly this number, or dense_bits, until a call for all.
  void set_bits(double bits, std::span<const std::string> names, Stream stream = nullptr);

  /// Collective over `shards`, on all ranks. For a model whose shards have a Sharer each: `shards` leads to
  /// one rank of each, and carries a few numbers in each review. Until a regroup, auto_bits then takes the
  /// same bits in all, if all can round. They must take the same steps, and set_bits and resume together.
  void choose_with(std::shared_ptr<Transport> shards);

  /// In stream order, on all ranks alike. Says by which factor the caller multiplied the last step's results
  /// before using them, apart from `loss_scale`, as clipping does. The residuals follow, so that the sum of
  /// factor times result tracks the sum of factor times mean. `factors` lies on the transport's device, and
  /// holds one float32 or one for each tensor. Three kinds of factor are special:
  ///
  /// - 0 undoes the step.
  /// - A negative one says that the results were added to the next step's gradients, so that the next factor
  ///   covers both steps.
  /// - NaN stands for the usual factor, which the Sharer learns from these calls. So does a step without a
  ///   call, but that sets the usual factor to 1 if none is known yet.
  ///
  /// A later call for the same step replaces this one, even 0. The work is
  /// done in the next step's copy of the residuals, or by an earlier call that waits for the stream. It needs
  /// rollback, and does nothing if no step has run since the start or a resume.
  void applied(ConstView factors, Stream stream = nullptr);
  /// The same for one factor that the host knows.
  void applied(float factor, Stream stream = nullptr);

  /// In stream order, on all ranks alike. Undoes the last step, whose results the caller discards. It needs
  /// rollback.
  void roll_back(Stream stream = nullptr);

  /// In stream order, on all ranks with the same values. Takes back a result of the last step that the caller
  /// could not use, so that later steps deliver it again. Elements that are not finite are left out. Not with
  /// reduce_scatter or ND4J's codec. With the dense exchange, capture CUDA graphs after the first call.
  void give_back(std::string_view name, ConstView result, Stream stream = nullptr);

  /// Local. Waits for `stream`, and gives the bytes that save would write for this rank. It also works
  /// once a call has reported a lost peer. With rollback, a step whose own call threw has been undone. NCCL
  /// reports later, so there call roll_back first.
  [[nodiscard]] std::vector<std::byte> state(Stream stream = nullptr);

  /// Collective. Like load, from what state gave after one step. Each rank passes any of those; together they
  /// must have that of every rank.
  Resumed restore(std::span<const std::span<const std::byte>> states, Stream stream = nullptr);

  /// Collective. Waits for `stream`, and writes this rank's state and `attachment` to one file in
  /// `directory`, which it makes if need be. Only once all ranks' files are safe are older checkpoints there
  /// removed. It refuses a folder that holds a checkpoint of other tensors, or that another job has locked.
  /// A Sharer locks the folder of its last save or load, and each one that it has used twice.
  void save(const std::filesystem::path& directory, std::span<const std::byte> attachment = {},
            Stream stream = nullptr);

  /// Collective. Resumes from the newest complete checkpoint in `directory`, or returns nothing if there is
  /// none. If one is damaged or holds other tensors, or another job has locked the folder, all ranks throw
  /// and nothing has changed. Its budgets replace this Sharer's if both began with the same
  /// SharerOptions::bits. Capture CUDA graphs afterwards.
  [[nodiscard]] std::optional<Resumed> load(const std::filesystem::path& directory, Stream stream = nullptr);

  /// Collective over `transport`, between steps. Waits for `stream`, and moves to the ranks of `transport`,
  /// whether or not the old one has failed. A newcomer first makes its Sharer on a transport of one rank.
  ///
  /// A step that failed or was rolled back stays undone, unless some rank has kept its results. Each rank
  /// that took part so far keeps its residuals, and the others start from zero. All get the source's scales,
  /// directions, usual factors and budget. Buckets stay valid, but the route and the shards may change, so
  /// capture CUDA graphs again. Call applied for the last step first; a negative factor then counts as 0.
  ///
  /// On NCCL a step has failed if the transport has, unless synchronize has returned since. If ranks differ
  /// in tensors or settings, all throw and stay in their old groups. After any other error, regroup again.
  Regrouped regroup(std::shared_ptr<Transport> transport, const RegroupOptions& options = {},
                    Stream stream = nullptr);

  /// It follows the budget. With ND4J's codec, whose messages vary in size, its counts are 0.
  [[nodiscard]] const Route& route() const;

  /// Local, and without a wait.
  [[nodiscard]] const Budget& budget() const;

  /// The part of a tensor whose mean `rank` gets: all of it, except with reduce_scatter. It may be empty.
  [[nodiscard]] Shard shard(std::string_view name, int rank) const;

  /// This rank's residual for a tensor, in float32. The dense exchange has only what it loaded.
  /// After applied, call synchronize first. With pack_residuals it waits for `stream`, which must follow the
  /// last step, and makes a copy on it that lasts until the Sharer's next call.
  [[nodiscard]] ConstView residual(std::string_view name, Stream stream = nullptr);

  /// The sum of what this rank dropped from a tensor, in float32. Needs track_dropped.
  [[nodiscard]] ConstView dropped(std::string_view name);

  /// Local. Waits for `stream`, and gives for each tensor the factor of applied at which its residual counts,
  /// or 0 if none is known.
  [[nodiscard]] std::vector<float> usual_factors(Stream stream = nullptr);

  /// Local. Waits for `stream`.
  [[nodiscard]] SharerStats stats(Stream stream = nullptr);

  /// Local. Waits for `stream`; the steps gather the figures without a wait. It needs Route::shaped.
  [[nodiscard]] Health health(Stream stream = nullptr);

 private:
  friend struct detail::SharerInternals;
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire

#pragma GCC visibility pop
