#include "cli/train/kernels.hpp"
#include "gradwire/error.hpp"

namespace gradwire::cli::train {

template <class Kernel>
void run_on_gpu(Kernel /*kernel*/, std::int64_t /*count*/, Stream /*stream*/) {
  throw Error(ErrorCode::unavailable, cuda_info().why_unavailable);
}

template void run_on_gpu(GatherInputs, std::int64_t, Stream);
template void run_on_gpu(SoftmaxLoss, std::int64_t, Stream);
template void run_on_gpu(SgdStep, std::int64_t, Stream);
template void run_on_gpu(AdamwStep, std::int64_t, Stream);
template void run_on_gpu(ApplyUpdate, std::int64_t, Stream);

}  // namespace gradwire::cli::train
