#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

// cuBLAS and cuSOLVER are opened at their first call. Linked, they would cost every program that has them a
// fifth of a second to start, and keep it from starting where they are not installed.
namespace gradwire::linalg::detail {

enum class CudaLibrary : std::uint8_t { cublas, cusolver };

/// Throws ErrorCode::unavailable if the library or the function is missing.
[[nodiscard]] void* find_function(CudaLibrary library, const char* name);

template <std::size_t Length>
struct FunctionName {
  constexpr FunctionName(const char (&name)[Length]) { std::copy_n(name, Length, text); }

  char text[Length]{};
};

template <CudaLibrary library, FunctionName name, class Signature>
struct Late;

template <CudaLibrary library, FunctionName name, class Result, class... Arguments>
struct Late<library, name, Result(Arguments...)> {
  static Result call(Arguments... arguments) {
    static const auto function =
        reinterpret_cast<Result (*)(Arguments...)>(find_function(library, name.text));
    return function(arguments...);
  }
};

}  // namespace gradwire::linalg::detail

// A function with the signature of the library's. The second macro sees the name after the headers' renaming.
#define GRADWIRE_CUBLAS(function) GRADWIRE_LATE(cublas, function)
#define GRADWIRE_CUSOLVER(function) GRADWIRE_LATE(cusolver, function)
#define GRADWIRE_LATE(library, function)                                                    \
  gradwire::linalg::detail::Late<gradwire::linalg::detail::CudaLibrary::library, #function, \
                                 decltype(function)>::call
