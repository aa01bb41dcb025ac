#include "core/fail.hpp"
#include "share/dense_steps.hpp"
#include "share/nd4j/steps.hpp"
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

template <class Step>
void tally_elements(Device /*device*/, std::int64_t /*count*/, const Step& /*step*/, Tally* /*total*/,
                    Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

template void tally_elements(Device, std::int64_t, const SurveyGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const DropGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const ClipResidual&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const SumSquares&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const WriteResult&, Tally*, Stream);

bool is_capturing(Device /*device*/, Stream /*stream*/) { fail(ErrorCode::unavailable, built_without_cuda); }

}  // namespace gradwire::gpu
