#include "core/fail.hpp"
#include "share/dense_steps.hpp"
#include "share/phase_clock.hpp"

namespace gradwire::gpu {

void end_phase(Device /*device*/, PhaseTimes* /*times*/, Phase /*phase*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

template <class Step>
void for_each_element(Device /*device*/, std::int64_t /*count*/, const Step& /*step*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

template void for_each_element(Device, std::int64_t, const PackDense&, Stream);
template void for_each_element(Device, std::int64_t, const UnpackDense&, Stream);
template void for_each_element(Device, std::int64_t, const FinishDense&, Stream);

}  // namespace gradwire::gpu
