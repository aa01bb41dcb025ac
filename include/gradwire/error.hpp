#pragma once

#if __cplusplus < 202002L
#error "gradwire's C++ headers need C++20, also with nvcc: -std=c++20"
#endif

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)

namespace gradwire {

enum class ErrorCode {
  invalid_argument = 1,  ///< The call was refused, and changed nothing.
  unavailable = 2,       ///< A device or component is missing from this build or machine.
  out_of_memory = 3,
  device = 4,       ///< CUDA or a library on top of it failed.
  transport = 5,    ///< MPI, NCCL or a peer failed.
  timeout = 6,      ///< A wait passed its deadline.
  mismatch = 7,     ///< Ranks disagree on layout, settings or step.
  bad_message = 8,  ///< A message or file is damaged, or of an unknown version.
  io = 9,
};

/// The one exception type that gradwire throws. The text names the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& text) : std::runtime_error(text), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace gradwire

#pragma GCC visibility pop
