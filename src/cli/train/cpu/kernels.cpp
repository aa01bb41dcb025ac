#include "cli/train/kernels.hpp"

namespace gradwire::cli::train {

template <class Kernel>
void run_on_cpu(Kernel kernel, std::int64_t count) {
  for (std::int64_t index = 0; index < count; ++index) kernel(index);
}

template void run_on_cpu(GatherInputs, std::int64_t);
template void run_on_cpu(SoftmaxLoss, std::int64_t);
template void run_on_cpu(SgdStep, std::int64_t);
template void run_on_cpu(AdamwStep, std::int64_t);
template void run_on_cpu(ApplyUpdate, std::int64_t);

}  // namespace gradwire::cli::train
