#include "cli/gpu.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli {

std::string claim_gpu(Device /*gpu*/) { throw Error(ErrorCode::unavailable, cuda_info().why_unavailable); }

}  // namespace gradwire::cli
