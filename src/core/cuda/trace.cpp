#include "core/trace.hpp"

#include <nvtx3/nvToolsExt.h>

namespace gradwire {

TraceRange::TraceRange(const char* name) { nvtxRangePushA(name); }

TraceRange::~TraceRange() { nvtxRangePop(); }

}  // namespace gradwire
