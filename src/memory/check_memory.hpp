#pragma once

#include "core/fail.hpp"
#include "gradwire/view.hpp"

namespace gradwire {

/// Throws unless `device` can address the view's elements. An empty view lies nowhere, and passes. The error
/// starts with the parts of `name`.
template <class... Parts>
void check_memory(ConstView view, Device device, const Parts&... name) {
  const auto refuse = [&](const auto&... why) { fail(ErrorCode::invalid_argument, name..., why...); };
  if (view.size < 0) refuse(" has size ", view.size);
  if (view.size == 0) return;
  if (view.device != device) refuse(" is on ", name_of(view.device), ", not on ", name_of(device));
  if (view.data == nullptr) refuse(" is null");
  if (reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    refuse(" is not aligned to its element size");
  }
}

}  // namespace gradwire
