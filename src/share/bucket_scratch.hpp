#pragma once

#include <initializer_list>
#include <vector>

#include "gradwire/workspace.hpp"

namespace gradwire {

/// The memory that one exchange works in: zeros, from a workspace of just that size. Its scope lasts as long
/// as it does, because tables on the device and captured graphs hold the addresses.
class BucketScratch {
 public:
  BucketScratch(Device device, std::initializer_list<ScratchSpec> plan)
      : workspace_(device, WorkspaceOptions::fixed(Workspace::required_bytes(plan)), nullptr),
        scope_(workspace_) {
    const OwnedStream stream(device);
    for (const ScratchSpec& spec : plan) {
      zero(parts_.emplace_back(scope_.allocate(spec.dtype, spec.size).view()), stream.get());
    }
    synchronize(device, stream.get());
  }

  /// In the order of the plan.
  [[nodiscard]] View operator[](std::size_t part) const { return parts_[part]; }

 private:
  Workspace workspace_;
  Workspace::Scope scope_;
  std::vector<View> parts_;
};

}  // namespace gradwire
