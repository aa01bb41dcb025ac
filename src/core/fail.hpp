#pragma once

#include <sstream>
#include <string>

#include "gradwire/error.hpp"

namespace gradwire {

template <class... Parts>
[[nodiscard]] std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an Error whose text is the parts, streamed one after the other.
template <class... Parts>
[[noreturn]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

/// For the files that stand in for CUDA code in a build without it.
inline constexpr const char* built_without_cuda =
    "this build of gradwire has no CUDA back end; build it again with nvcc";

}  // namespace gradwire
