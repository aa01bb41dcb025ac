#include "core/fail.hpp"
#include "gradwire/device.hpp"

namespace gradwire {

CudaInfo cuda_info() { return {.why_unavailable = built_without_cuda}; }

}  // namespace gradwire
