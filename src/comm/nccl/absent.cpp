#include "comm/nccl/gpu.hpp"
#include "core/fail.hpp"
#include "gradwire/nccl.hpp"

namespace gradwire {
namespace {

[[noreturn]] void refuse() { fail(ErrorCode::unavailable, "NCCL is unavailable: ", GRADWIRE_WHY_NO_NCCL); }

}  // namespace

NcclInfo nccl_info() { return {.why_unavailable = GRADWIRE_WHY_NO_NCCL}; }

NcclId make_nccl_id() { refuse(); }

std::shared_ptr<Transport> comm::connect_nccl(const NcclId& /*id*/, int /*rank*/, int /*size*/,
                                              TransportOptions /*options*/, const std::string& /*host*/) {
  refuse();
}

void comm::require_nccl(Device /*device*/) { refuse(); }

Device comm::current_gpu() { refuse(); }

comm::GpuUuid comm::uuid_of(Device /*device*/) { refuse(); }

}  // namespace gradwire
