#pragma once

#include "encode/backend.hpp"

namespace gradwire {

/// How the bucket and the step in progress are going. It lies on the device, so no one waits to learn of it.
struct Verdict {
  native::Word not_finite = 0;  ///< Of the bucket, whose results will be NaN.
  native::Word disagreed = 0;  ///< Of the bucket: ranks are at different buckets or steps. Implies the first.
  native::Word step_not_finite = 0;
  native::Counter skipped_steps = 0;
  native::LossScale loss_scale;
};

}  // namespace gradwire
