#include "gradwire/sharer.hpp"

#include <new>
#include <tuple>

#include "capi/conversions.hpp"
#include "capi/status.hpp"
#include "comm/agreement.hpp"
#include "encode/tensors.hpp"
#include "share/internals.hpp"

namespace gw = gradwire;
using gw::capi::array_of;
using gw::capi::guarded;
using gw::capi::required;
using gw::capi::Sized;

struct gradwire_sharer {
  gw::Sharer sharer;
  gw::Device device;
  std::vector<gw::TensorSpec> tensors;
  std::vector<gw::View> gradients;  // One per tensor, kept so that a step does not allocate.

  [[nodiscard]] const std::string& name(std::int64_t tensor) const {
    return tensors[gw::capi::index_from(tensor, tensors.size())].name;
  }

  [[nodiscard]] std::span<gw::View> views(const gradwire_view* given, std::int64_t count,
                                          std::size_t wanted) {
    // Sharer::start refuses the bucket of a larger Sharer.
    std::span<gw::View> front = std::span(gradients).first(std::min(wanted, gradients.size()));
    if (front.size() == wanted) {
      gw::capi::convert_views(given, count, "gradients", device, front);
    }
    return front;
  }
};

struct gradwire_bucket {
  gw::Bucket bucket;
  std::size_t tensors;
};

namespace gradwire::capi {
namespace {

constexpr std::size_t oldest_nd4j_size = 72;
constexpr std::size_t oldest_options_size = 48;
constexpr std::size_t oldest_route_size = 40;
constexpr std::size_t oldest_stats_size = 80;
constexpr std::size_t oldest_resumed_size = 32;
constexpr std::size_t oldest_health_size = 32;
constexpr std::size_t oldest_budget_size = 48;
constexpr std::size_t oldest_regrouped_size = 40;

constexpr gradwire_exchange number_of(Exchange exchange) { return static_cast<gradwire_exchange>(exchange); }

static_assert(auto_bits == GRADWIRE_BITS_AUTO && dense_bits == GRADWIRE_BITS_DENSE);
static_assert(number_of(Exchange::automatic) == GRADWIRE_EXCHANGE_AUTO);
static_assert(number_of(Exchange::gather) == GRADWIRE_EXCHANGE_GATHER);
static_assert(number_of(Exchange::sharded) == GRADWIRE_EXCHANGE_SHARDED);
static_assert(number_of(Exchange::two_level) == GRADWIRE_EXCHANGE_TWO_LEVEL);
static_assert(number_of(Exchange::dense) == GRADWIRE_EXCHANGE_DENSE);
static_assert(number_of(Exchange::reduce_scatter) == GRADWIRE_EXCHANGE_REDUCE_SCATTER);

Exchange exchange_from(gradwire_exchange exchange) {
  if (exchange < GRADWIRE_EXCHANGE_AUTO || exchange > GRADWIRE_EXCHANGE_REDUCE_SCATTER) {
    fail(ErrorCode::invalid_argument, "unknown exchange ", exchange);
  }
  return static_cast<Exchange>(exchange);
}

ThresholdPolicy policy_from(std::int64_t policy) {
  if (policy == GRADWIRE_ND4J_ADAPTIVE) return ThresholdPolicy::adaptive;
  if (policy == GRADWIRE_ND4J_FIXED) return ThresholdPolicy::fixed;
  if (policy == GRADWIRE_ND4J_TARGET_SPARSITY) return ThresholdPolicy::target_sparsity;
  fail(ErrorCode::invalid_argument, "unknown threshold policy ", policy);
}

Nd4jOptions nd4j_from(const gradwire_nd4j_options* pointer) {
  const gradwire_nd4j_options given = Sized(pointer, oldest_nd4j_size, "nd4j").read();
  const Nd4jOptions usual;
  return {.policy = policy_from(given.policy),
          .threshold = or_default(given.threshold, usual.threshold),
          .min_sparsity = or_default(given.min_sparsity, usual.min_sparsity),
          .max_sparsity = or_default(given.max_sparsity, usual.max_sparsity),
          .target_sparsity = or_default(given.target_sparsity, usual.target_sparsity),
          .factor = or_default(given.factor, usual.factor),
          .clip_multiple = or_default(given.clip_multiple, usual.clip_multiple),
          .clip_period = given.clip_period == -1 ? 0 : or_default(given.clip_period, usual.clip_period),
          .sum = given.sum != 0};
}

/// Also gives the tensors their shapes.
SharerOptions sharer_options_from(const gradwire_sharer_options* pointer, Device device,
                                  std::span<TensorSpec> tensors) {
  if (pointer == nullptr) return {};
  const gradwire_sharer_options given = Sized(pointer, oldest_options_size, "options").read();
  for (std::size_t index = 0; given.shapes != nullptr && index < tensors.size(); ++index) {
    const std::span sizes = array_of(given.shapes[index].sizes, given.shapes[index].dimensions, "a shape");
    tensors[index].shape.assign(sizes.begin(), sizes.end());
  }
  const CodecOptions codec = options_from(given.codec);
  SharerOptions options{.bits = codec.bits,
                        .exchange = exchange_from(given.exchange),
                        .guard = codec.guard,
                        .rounding = codec.rounding,
                        .decay = codec.decay,
                        .step_size = codec.step_size,
                        .rollback = given.no_rollback == 0 || given.rollback != 0,
                        .track_dropped = codec.track_dropped,
                        .threads = codec.threads,
                        .shaping = given.no_shaping == 0,
                        .least_bits = or_default(given.least_bits, SharerOptions{}.least_bits),
                        .slack = or_default(given.slack, SharerOptions{}.slack),
                        .rebalance = given.no_rebalance == 0,
                        .pack_residuals = given.pack_residuals != 0};
  if (given.loss_scale != nullptr) options.loss_scale = view_of(given.loss_scale, 1, device);
  if (given.nd4j != nullptr) options.nd4j = nd4j_from(given.nd4j);
  if (given.node != nullptr) options.node = *given.node;
  return options;
}

/// A copy for gradwire_free.
gradwire_bytes hand_over(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  void* data = ::operator new(bytes.size());
  std::memcpy(data, bytes.data(), bytes.size());
  return {data, std::ssize(bytes)};
}

gradwire_resumed resumed_for_c(const Resumed& resumed) {
  return {
      .ranks = resumed.ranks, .exact = resumed.exact ? 1 : 0, .attachment = hand_over(resumed.attachment)};
}

std::span<const std::byte> bytes_from(const void* data, std::int64_t bytes, const char* name) {
  return array_of(static_cast<const std::byte*>(data), bytes, name);
}

}  // namespace
}  // namespace gradwire::capi

namespace {

gw::Sharer& sharer_of(gradwire_sharer* sharer) { return required(sharer, "sharer").sharer; }
gw::Stream stream_of(gradwire_stream stream) { return static_cast<gw::Stream>(stream); }

}  // namespace

void gradwire_free(void* data) { ::operator delete(data); }

gradwire_status gradwire_sharer_create(gradwire_transport* transport, const gradwire_tensor_spec* tensors,
                                       int64_t count, const gradwire_sharer_options* options,
                                       gradwire_sharer** sharer) {
  return guarded([&] {
    required(sharer, "sharer") = nullptr;
    const std::shared_ptr<gw::Transport>& over = required(transport, "transport").transport;
    std::vector<gw::TensorSpec> specs;
    gw::SharerOptions settings;
    gw::comm::succeed_or_fail_together(*over, [&] {
      specs = gw::capi::specs_from(tensors, count);
      settings = gw::capi::sharer_options_from(options, over->device(), specs);
    });
    *sharer = new gradwire_sharer{gw::Sharer(over, specs, settings), over->device(), specs,
                                  std::vector<gw::View>(specs.size())};
  });
}

gradwire_status gradwire_sharer_decline(gradwire_transport* transport, const char* cause) {
  return guarded([&] {
    gw::comm::succeed_or_fail_together(*required(transport, "transport").transport, [&] {
      gw::fail(gw::ErrorCode::invalid_argument, &required(cause, "cause"));
    });
  });
}

void gradwire_sharer_destroy(gradwire_sharer* sharer) { delete sharer; }

gradwire_status gradwire_sharer_average(gradwire_sharer* sharer, const gradwire_view* gradients,
                                        int64_t count, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    self.sharer.average(self.views(gradients, count, self.tensors.size()), stream_of(stream));
  });
}

gradwire_status gradwire_bucket_create(gradwire_sharer* sharer, const int64_t* tensors, int64_t count,
                                       gradwire_bucket** bucket) {
  return guarded([&] {
    required(bucket, "bucket") = nullptr;
    const std::span given = array_of(tensors, count, "tensors");
    // A negative index becomes one that is too large, which all ranks then refuse together.
    const std::vector<std::size_t> indices(given.begin(), given.end());
    *bucket = new gradwire_bucket{sharer_of(sharer).bucket(indices), indices.size()};
  });
}

void gradwire_bucket_destroy(gradwire_bucket* bucket) { delete bucket; }

gradwire_status gradwire_sharer_start(gradwire_sharer* sharer, const gradwire_bucket* bucket,
                                      const gradwire_view* gradients, int64_t count, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    const gradwire_bucket& group = required(bucket, "bucket");
    self.sharer.start(group.bucket, self.views(gradients, count, group.tensors), stream_of(stream));
  });
}

gradwire_status gradwire_sharer_collect(gradwire_sharer* sharer, gradwire_stream stream) {
  return guarded([&] { sharer_of(sharer).collect(stream_of(stream)); });
}

gradwire_status gradwire_sharer_wait(gradwire_sharer* sharer, gradwire_stream stream) {
  return guarded([&] { sharer_of(sharer).wait(stream_of(stream)); });
}

gradwire_status gradwire_sharer_synchronize(gradwire_sharer* sharer, gradwire_stream stream) {
  return guarded([&] { sharer_of(sharer).synchronize(stream_of(stream)); });
}

gradwire_status gradwire_sharer_choose_with(gradwire_sharer* sharer, gradwire_transport* shards) {
  return guarded([&] { sharer_of(sharer).choose_with(required(shards, "shards").transport); });
}

gradwire_status gradwire_sharer_set_bits(gradwire_sharer* sharer, double bits, const int64_t* tensors,
                                         int64_t count, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    gw::detail::SharerInternals::set_bits(self.sharer, bits, stream_of(stream), [&] {
      std::vector<std::size_t> indices;
      for (const std::int64_t tensor : array_of(tensors, count, "tensors")) {
        indices.push_back(gw::capi::index_from(tensor, self.tensors.size()));
      }
      return indices;
    });
  });
}

gradwire_status gradwire_sharer_applied(gradwire_sharer* sharer, const float* factors, int64_t count,
                                        gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    self.sharer.applied({factors, count, gw::DType::float32, self.device}, stream_of(stream));
  });
}

gradwire_status gradwire_sharer_applied_value(gradwire_sharer* sharer, float factor, gradwire_stream stream) {
  return guarded([&] { sharer_of(sharer).applied(factor, stream_of(stream)); });
}

gradwire_status gradwire_sharer_roll_back(gradwire_sharer* sharer, gradwire_stream stream) {
  return guarded([&] { sharer_of(sharer).roll_back(stream_of(stream)); });
}

gradwire_status gradwire_sharer_give_back(gradwire_sharer* sharer, int64_t tensor,
                                          const gradwire_view* result, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    const gw::View view = gw::capi::view_from(required(result, "result"), "result", self.device);
    self.sharer.give_back(self.name(tensor), view, stream_of(stream));
  });
}

gradwire_status gradwire_sharer_get_state(gradwire_sharer* sharer, gradwire_bytes* state,
                                          gradwire_stream stream) {
  return guarded([&] {
    required(state, "state") = {};
    *state = gw::capi::hand_over(sharer_of(sharer).state(stream_of(stream)));
  });
}

gradwire_status gradwire_sharer_restore(gradwire_sharer* sharer, const gradwire_bytes* states, int64_t count,
                                        gradwire_resumed* resumed, gradwire_stream stream) {
  return guarded([&] {
    const Sized target(resumed, gw::capi::oldest_resumed_size, "resumed");
    std::vector<std::span<const std::byte>> parts;
    for (const gradwire_bytes& state : array_of(states, count, "states")) {
      parts.push_back(gw::capi::bytes_from(state.data, state.bytes, "a state"));
    }
    target.write(gw::capi::resumed_for_c(sharer_of(sharer).restore(parts, stream_of(stream))));
  });
}

gradwire_status gradwire_sharer_save(gradwire_sharer* sharer, const char* directory, const void* attachment,
                                     int64_t bytes, gradwire_stream stream) {
  return guarded([&] {
    sharer_of(sharer).save(&required(directory, "directory"),
                           gw::capi::bytes_from(attachment, bytes, "attachment"), stream_of(stream));
  });
}

gradwire_status gradwire_sharer_load(gradwire_sharer* sharer, const char* directory,
                                     gradwire_resumed* resumed, gradwire_stream stream) {
  return guarded([&] {
    const Sized target(resumed, gw::capi::oldest_resumed_size, "resumed");
    const auto found = sharer_of(sharer).load(&required(directory, "directory"), stream_of(stream));
    target.write(found ? gw::capi::resumed_for_c(*found) : gradwire_resumed{});
  });
}

gradwire_status gradwire_sharer_regroup(gradwire_sharer* sharer, gradwire_transport* transport,
                                        int32_t afresh, gradwire_regrouped* regrouped,
                                        gradwire_stream stream) {
  return guarded([&] {
    const Sized target(regrouped, gw::capi::oldest_regrouped_size, "regrouped");
    const gw::Regrouped found = sharer_of(sharer).regroup(required(transport, "transport").transport,
                                                          {.afresh = afresh != 0}, stream_of(stream));
    target.write({.steps = found.steps,
                  .source = found.source,
                  .behind = found.behind ? 1 : 0,
                  .any_behind = found.any_behind ? 1 : 0,
                  .fresh = found.fresh ? 1 : 0,
                  .lost = found.lost});
  });
}

gradwire_status gradwire_sharer_read(gradwire_sharer* sharer, gradwire_account account, int64_t tensor,
                                     float* values, int64_t elements, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    const std::string& name = self.name(tensor);
    gw::detail::SharerInternals::wait_to_read(self.sharer, stream_of(stream));
    const gw::ConstView kept = gw::capi::means_dropped(account)
                                   ? self.sharer.dropped(name)
                                   : self.sharer.residual(name, stream_of(stream));
    gw::capi::copy_to_host(kept, values, elements, stream_of(stream));
  });
}

gradwire_status gradwire_sharer_copy_residuals(gradwire_sharer* sharer, const gradwire_view* targets,
                                               int64_t count, gradwire_stream stream) {
  return guarded([&] {
    gradwire_sharer& self = required(sharer, "sharer");
    gw::capi::convert_views(targets, count, "targets", self.device, self.gradients);
    for (std::size_t index = 0; index < self.tensors.size(); ++index) {
      const gw::TensorSpec& tensor = self.tensors[index];
      const gw::View target = self.gradients[index];
      if (target.dtype != gw::DType::float32) {
        gw::fail(gw::ErrorCode::invalid_argument, "the target of \"", tensor.name, "\" is not float32");
      }
      gw::check_tensor_view(tensor, target, self.device, "target");
    }
    gw::detail::SharerInternals::wait_to_read(self.sharer, stream_of(stream));
    for (std::size_t index = 0; index < self.tensors.size(); ++index) {
      const gw::ConstView residual = self.sharer.residual(self.tensors[index].name, stream_of(stream));
      gw::copy(residual, self.gradients[index], stream_of(stream));
    }
  });
}

gradwire_status gradwire_sharer_get_usual_factors(gradwire_sharer* sharer, float* factors, int64_t count,
                                                  gradwire_stream stream) {
  return guarded([&] {
    const std::vector<float> usual = sharer_of(sharer).usual_factors(stream_of(stream));
    gw::capi::copy_to_host(gw::view_of(usual), factors, count, nullptr);
  });
}

gradwire_status gradwire_sharer_get_route(const gradwire_sharer* sharer, gradwire_route* route) {
  return guarded([&] {
    const gw::Route& taken = required(sharer, "sharer").sharer.route();
    Sized(route, gw::capi::oldest_route_size, "route")
        .write({.exchange = gw::capi::number_of(taken.exchange),
                .across_nodes = gw::capi::number_of(taken.across_nodes),
                .bytes_sent = taken.bytes_sent,
                .in_node_bytes = taken.in_node_bytes,
                .notice = taken.notice.c_str(),
                .shaped = taken.shaped ? 1 : 0});
  });
}

gradwire_status gradwire_sharer_get_budget(const gradwire_sharer* sharer, gradwire_budget* budget,
                                           double* tensors, int64_t count) {
  return guarded([&] {
    const Sized target(budget, gw::capi::oldest_budget_size, "budget");
    const gw::Budget& now = required(sharer, "sharer").sharer.budget();
    if (count != 0 && count != std::ssize(now.tensors)) {
      gw::fail(gw::ErrorCode::invalid_argument, "got room for ", count, " tensors, but there are ",
               now.tensors.size());
    }
    std::copy_n(now.tensors.begin(), count, array_of(tensors, count, "tensors").begin());
    target.write({.bits = now.bits,
                  .automatic = now.automatic ? 1 : 0,
                  .measuring = now.measuring ? 1 : 0,
                  .resting = now.resting ? 1 : 0,
                  .reason = now.reason.c_str()});
  });
}

gradwire_status gradwire_sharer_get_shard(const gradwire_sharer* sharer, int64_t tensor, int32_t rank,
                                          int64_t* first, int64_t* elements) {
  return guarded([&] {
    const gradwire_sharer& self = required(sharer, "sharer");
    const gw::Shard shard = self.sharer.shard(self.name(tensor), rank);
    std::tie(required(first, "first"), required(elements, "elements")) =
        std::pair(shard.first, shard.elements);
  });
}

gradwire_status gradwire_sharer_get_stats(gradwire_sharer* sharer, gradwire_sharer_stats* stats,
                                          gradwire_codec_stats* codec, gradwire_stream stream) {
  return guarded([&] {
    const Sized target(stats, gw::capi::oldest_stats_size, "stats");
    const gw::SharerStats totals = sharer_of(sharer).stats(stream_of(stream));
    if (codec != nullptr) {
      Sized(codec, gw::capi::oldest_codec_stats_size, "codec").write(gw::capi::to_c(totals.codec));
    }
    target.write({.steps = totals.steps,
                  .bytes_sent = totals.bytes_sent,
                  .in_node_bytes = totals.in_node_bytes,
                  .dense_bytes = totals.dense_bytes,
                  .encode_seconds = totals.encode_seconds,
                  .exchange_seconds = totals.exchange_seconds,
                  .decode_seconds = totals.decode_seconds,
                  .nd4j_threshold = totals.nd4j_threshold,
                  .nd4j_bitmap_steps = totals.nd4j_bitmap_steps,
                  .dense_own_type_bytes = totals.dense_own_type_bytes});
  });
}

gradwire_status gradwire_sharer_get_health(gradwire_sharer* sharer, gradwire_health* total,
                                           gradwire_health* tensors, int64_t count, gradwire_stream stream) {
  return guarded([&] {
    const Sized target(total, gw::capi::oldest_health_size, "total");
    const gw::Health health = sharer_of(sharer).health(stream_of(stream));
    if (count != 0 && count != std::ssize(health.tensors)) {
      gw::fail(gw::ErrorCode::invalid_argument, "got room for ", count, " tensors, but there are ",
               health.tensors.size());
    }
    const auto for_c = [](const gw::TensorHealth& figures) {
      return gradwire_health{0, figures.gradient_norm, figures.worst_rows, figures.residual_steps};
    };
    target.write(for_c(health.total));
    // The elements lie as far apart as the caller's struct is long.
    auto* next = reinterpret_cast<char*>(array_of(tensors, count, "tensors").data());
    for (std::int64_t index = 0; index < count; ++index, next += total->size) {
      auto* element = reinterpret_cast<gradwire_health*>(next);
      element->size = total->size;
      Sized(element, gw::capi::oldest_health_size, "tensors").write(for_c(health.tensors[index]));
    }
  });
}
