#include "core/fail.hpp"
#include "share/nd4j/ops.hpp"
#include "share/ops/launch.hpp"

namespace gradwire::gpu {

void preload_ops(Device /*device*/) { fail(ErrorCode::unavailable, built_without_cuda); }

void launch_op(Device /*device*/, const ElementOp& /*op*/, std::span<const ViewRange> /*ranges*/,
               std::span<const View> /*views*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void launch_op(Device /*device*/, const ControlOp& /*op*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

void launch_op(Device /*device*/, const BlendOp& /*op*/, Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

template <class Op>
void tally_elements(Device /*device*/, std::int64_t /*count*/, const Op& /*op*/, Tally* /*total*/,
                    Stream /*stream*/) {
  fail(ErrorCode::unavailable, built_without_cuda);
}

template void tally_elements(Device, std::int64_t, const SurveyGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const DropGradient&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const ClipResidual&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const SumSquares&, Tally*, Stream);
template void tally_elements(Device, std::int64_t, const WriteResult&, Tally*, Stream);

}  // namespace gradwire::gpu
