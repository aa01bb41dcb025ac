#include "share/plan/setup.hpp"

#include <random>

#include "comm/agreement.hpp"
#include "core/fail.hpp"
#include "share/plan/handshake.hpp"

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
  require(!options.pack_residuals, "pack_residuals");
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

std::shared_ptr<const RankPlan> agree_on_plan(const std::shared_ptr<Transport>& transport,
                                              std::span<const TensorSpec> tensors,
                                              const SharerOptions& options) {
  if (!transport) fail(invalid, "the transport is null");
  comm::succeed_or_fail_together(*transport, [&] { check_setup(tensors, options, transport->device()); });
  require_same_setup(*transport, tensors, options);
  auto plan = std::make_shared<RankPlan>(transport, tensors, find_nodes(*transport, options.node), options);
  std::random_device random;
  std::uniform_int_distribution<std::uint64_t> groups(StepId::checkpoint + 1);
  plan->group = comm::gather_records(*transport, groups(random)).front();
  return plan;
}

}  // namespace gradwire
