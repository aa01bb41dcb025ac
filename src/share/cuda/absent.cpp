#include "core/fail.hpp"
#include "share/nd4j/steps.hpp"
#include "share/passes.hpp"

namespace gradwire::gpu {

void preload_passes(Device /*device*/) { fail(ErrorCode::unavailable, built_without_cuda); }

void run_pass(Device /*device*/, const ElementStep& /*step*/, std::span<const Stretch> /*stretches*/,
              std::span<const View> /*views*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void run_pass(Device /*device*/, const ControlStep& /*step*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void run_pass(Device /*device*/, const BlendPass& /*pass*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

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

}  // namespace gradwire::gpu
