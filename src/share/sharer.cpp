#include "gradwire/sharer.hpp"

#include <algorithm>
#include <numeric>

#include "comm/together.hpp"
#include "core/fail.hpp"
#include "encode/tensors.hpp"
#include "memory/check_memory.hpp"
#include "memory/overlaps.hpp"
#include "share/checkpoint/checkpoint.hpp"
#include "share/checkpoint/folder_lock.hpp"
#include "share/handshake.hpp"
#include "share/route.hpp"
#include "share/steps.hpp"

namespace gradwire {
namespace {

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

}  // namespace

struct Sharer::Impl {
  Impl(std::shared_ptr<Transport> over, std::vector<TensorSpec> specs, std::span<const int> nodes,
       const SharerOptions& options)
      : transport(std::move(over)),
        tensors(std::move(specs)),
        meter(transport->device()),
        scheme(options.nd4j ? make_nd4j_scheme(*transport, meter, tensors, options)
                            : make_native_scheme(*transport, meter, tensors, nodes, options)),
        steps(*transport, *scheme, meter, tensors.size()),
        overlaps(tensors.size()) {
    make_whole();
  }

  [[nodiscard]] std::shared_ptr<Steps::Plan> plan(std::span<const std::size_t> indices) const {
    return std::make_shared<Steps::Plan>(scheme, tensors, indices, transport->device());
  }

  void make_whole() {
    std::vector<std::size_t> all(tensors.size());
    std::iota(all.begin(), all.end(), 0);
    whole = plan(all);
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

  void check_gradients(const Steps::Plan& bucket, std::span<const View> gradients) {
    check_view_count(bucket.tensors.size(), gradients.size(), "gradient");
    for (std::size_t place = 0; place < gradients.size(); ++place) {
      const std::size_t index = bucket.tensors[place];
      check_gradient(tensors[index], gradients[place], transport->device());
      if (steps.has_started(index)) {
        fail(invalid, "tensor \"", tensors[index].name, "\" was already started in this step");
      }
    }
    overlaps.refuse_among(gradients, "gradient");
  }

  void require_between_steps(const char* call) const {
    if (steps.in_progress()) fail(invalid, call, " cannot come between start and wait");
  }

  /// Before a step changes anything. A lost peer goes first, since it also leaves stale headers behind.
  void check_before_step(Stream stream) const {
    transport->check(stream);
    scheme->check();
  }

  /// The CPU has finished a step when its call returns, so that call can throw what it found.
  void check_finished_step() const {
    if (!transport->device().is_cuda()) scheme->check();
  }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    const auto found = std::ranges::find(tensors, name, &TensorSpec::name);
    if (found == tensors.end()) fail(invalid, "there is no tensor \"", name, "\"");
    return found - tensors.begin();
  }

  /// Collective. Waits for `stream`.
  [[nodiscard]] Snapshot snapshot(Stream stream) const {
    scheme->settle(stream);
    transport->synchronize(stream);
    Snapshot taken;
    comm::succeed_or_fail_together(*transport, [&] {
      scheme->check();
      taken = scheme->snapshot(stream);
    });
    return taken;
  }

  [[nodiscard]] checkpoint::Preparations preparations(Snapshot& loaded, Stream stream) const {
    return {.check_histories = [this, &loaded] { scheme->check_histories(loaded); },
            .make_residuals = [this, &loaded, stream] { make_residuals(loaded, stream); }};
  }

  /// Gives the scheme residuals, and `loaded` their views.
  void make_residuals(Snapshot& loaded, Stream stream) const {
    scheme->make_residuals();
    const Snapshot fuller = scheme->snapshot(stream);
    for (std::size_t index = 0; index < fuller.tensors.size(); ++index) {
      loaded.tensors[index].residual = fuller.tensors[index].residual;
    }
  }

  std::shared_ptr<Transport> transport;
  std::vector<TensorSpec> tensors;
  Meter meter;
  std::shared_ptr<Scheme> scheme;
  std::shared_ptr<Steps::Plan> whole;  ///< Null from when the caller makes buckets until average needs it.
  Steps steps;
  Overlaps overlaps;
  checkpoint::FolderLock folder_lock;
  std::int64_t earlier_steps = 0;  ///< With it, a state counts its steps on from the one that was restored.
};

Sharer::Sharer(std::shared_ptr<Transport> transport, std::vector<TensorSpec> tensors,
               const SharerOptions& options) {
  if (!transport) fail(invalid, "the transport is null");
  comm::succeed_or_fail_together(*transport, [&] { check_setup(tensors, options, transport->device()); });
  require_same_setup(*transport, tensors, options);
  const std::vector<int> nodes = find_nodes(*transport, options.node);
  comm::succeed_or_fail_together(
      *transport, [&] { impl_ = std::make_unique<Impl>(transport, std::move(tensors), nodes, options); });
}

Sharer::Sharer(Sharer&&) noexcept = default;
Sharer& Sharer::operator=(Sharer&&) noexcept = default;
Sharer::~Sharer() = default;

void Sharer::average(std::span<const View> gradients, Stream stream) {
  impl_->require_between_steps("average");
  if (!impl_->whole) impl_->make_whole();
  impl_->check_gradients(*impl_->whole, gradients);
  impl_->check_before_step(stream);
  impl_->steps.run_whole(*impl_->whole, gradients, stream);
  impl_->check_finished_step();
}

Bucket Sharer::bucket(std::span<const std::size_t> tensors) {
  impl_->steps.free_transport();
  Transport& transport = *impl_->transport;
  comm::succeed_or_fail_together(transport, [&] { impl_->check_indices(tensors); });
  require_same_bucket(transport, tensors);
  impl_->whole.reset();
  std::shared_ptr<Steps::Plan> plan;
  comm::succeed_or_fail_together(transport, [&] { plan = impl_->plan(tensors); });
  return Bucket(std::move(plan));
}

void Sharer::start(const Bucket& bucket, std::span<const View> gradients, Stream stream) {
  if (!bucket.plan_ || bucket.plan_->scheme.lock() != impl_->scheme) {
    fail(invalid, "the bucket belongs to another Sharer, or was moved from");
  }
  impl_->check_gradients(*bucket.plan_, gradients);
  // The collectives will go to a stream of our own.
  if (!impl_->steps.in_progress()) impl_->check_before_step(nullptr);
  impl_->steps.start(bucket.plan_, gradients, stream);
}

void Sharer::wait(Stream stream) {
  const TraceRange range("gradwire wait");
  impl_->steps.finish(stream);
  impl_->check_finished_step();
}

void Sharer::synchronize(Stream stream) {
  impl_->require_between_steps("synchronize");
  impl_->scheme->settle(stream);
  impl_->transport->synchronize(stream);
  impl_->scheme->check();
}

void Sharer::save(const std::filesystem::path& directory, std::span<const std::byte> attachment,
                  Stream stream) {
  impl_->require_between_steps("save");
  const Snapshot snapshot = impl_->snapshot(stream);
  checkpoint::FolderLock lock(*impl_->transport, directory);
  checkpoint::save(*impl_->transport, directory, snapshot, attachment);
  impl_->folder_lock = std::move(lock);
}

std::optional<Resumed> Sharer::load(const std::filesystem::path& directory, Stream stream) {
  impl_->require_between_steps("load");
  Snapshot snapshot = impl_->snapshot(stream);
  checkpoint::FolderLock lock(*impl_->transport, directory);
  std::optional<Resumed> resumed =
      checkpoint::load(*impl_->transport, directory, snapshot, impl_->preparations(snapshot, stream));
  if (resumed) impl_->scheme->resume(snapshot, stream);
  impl_->folder_lock = std::move(lock);
  return resumed;
}

std::vector<std::byte> Sharer::state(Stream stream) {
  impl_->require_between_steps("state");
  synchronize(stream);
  const std::int64_t steps = impl_->earlier_steps + impl_->scheme->steps(stream);
  return checkpoint::state(*impl_->transport, steps, impl_->scheme->snapshot(stream));
}

Resumed Sharer::restore(std::span<const std::span<const std::byte>> states, Stream stream) {
  impl_->require_between_steps("restore");
  Snapshot snapshot = impl_->snapshot(stream);
  checkpoint::Restored restored =
      checkpoint::restore(*impl_->transport, states, snapshot, impl_->preparations(snapshot, stream));
  impl_->scheme->resume(snapshot, stream);
  impl_->earlier_steps = restored.steps - impl_->scheme->steps(stream);
  return std::move(restored.resumed);
}

void Sharer::applied(ConstView factors, Stream stream) {
  impl_->require_between_steps("applied");
  const auto tensors = std::ssize(impl_->tensors);
  if (factors.dtype != DType::float32 || (factors.size != 1 && factors.size != tensors)) {
    fail(invalid, "applied takes 1 float32 or one for each of the ", tensors, " tensors, not ", factors.size,
         " ", name_of(factors.dtype));
  }
  check_memory(factors, impl_->transport->device(), "the view of the factors");
  impl_->scheme->applied(factors, stream);
}

void Sharer::applied(float factor, Stream stream) {
  impl_->require_between_steps("applied");
  impl_->scheme->applied(factor, stream);
}

void Sharer::roll_back(Stream stream) {
  impl_->require_between_steps("roll_back");
  impl_->scheme->roll_back(stream);
}

void Sharer::give_back(std::string_view name, ConstView result, Stream stream) {
  impl_->require_between_steps("give_back");
  const std::size_t index = impl_->index_of(name);
  check_tensor_view(impl_->tensors[index], result, impl_->transport->device(), "result");
  impl_->scheme->give_back(index, result, stream);
}

const Route& Sharer::route() const { return impl_->scheme->route(); }

Shard Sharer::shard(std::string_view name, int rank) const {
  const std::size_t index = impl_->index_of(name);
  const int ranks = impl_->transport->ranks();
  if (rank < 0 || rank >= ranks) fail(invalid, "there is no rank ", rank, " among ", ranks);
  if (route().exchange == Exchange::reduce_scatter) return impl_->scheme->shard(index, rank);
  return {0, impl_->tensors[index].elements};
}

ConstView Sharer::residual(std::string_view name) {
  impl_->require_between_steps("residual");
  return impl_->scheme->residual(impl_->index_of(name));
}

ConstView Sharer::dropped(std::string_view name) {
  impl_->require_between_steps("dropped");
  return impl_->scheme->dropped(impl_->index_of(name));
}

SharerStats Sharer::stats(Stream stream) {
  impl_->require_between_steps("stats");
  synchronize(stream);
  SharerStats stats = impl_->meter.read(impl_->transport->ranks(), stream);
  impl_->scheme->report(stats, stream);
  return stats;
}

}  // namespace gradwire
