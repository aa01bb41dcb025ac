#pragma once

#include "encode/codec_memory.hpp"

namespace gradwire {

/// How the bucket and the step in progress are going. It lies on the device, so no one waits to learn of it.
struct StepStatus {
  native::Word not_finite = 0;       ///< The bucket's results will be NaN.
  native::Word disagreed = 0;        ///< Ranks are at different buckets or steps. It implies not_finite.
  native::Word step_not_finite = 0;  ///< Some bucket of the step was not finite.
  native::Word shaping_steps = 0;    ///< A hash of the steps that the bucket's shaping has seen.
  native::Counter skipped_steps = 0;
  native::LossScale loss_scale;
};

}  // namespace gradwire
