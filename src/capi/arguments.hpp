#pragma once

// Checks and conversions for what C callers pass.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/fail.hpp"
#include "gradwire/device.hpp"
#include "gradwire/dtype.hpp"
#include "gradwire/gradwire.h"

namespace gradwire::capi {

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, name, " is null");
  return *pointer;
}

/// An empty array may be null.
template <class T>
std::span<T> array_of(T* items, std::int64_t count, const char* name) {
  if (count < 0) fail(ErrorCode::invalid_argument, name, " has a negative length, ", count);
  if (count == 0) return {};
  return {&required(items, name), static_cast<std::size_t>(count)};
}

inline DType dtype_from(gradwire_dtype dtype) {
  switch (dtype) {
    case GRADWIRE_FLOAT32:
      return DType::float32;
    case GRADWIRE_FLOAT16:
      return DType::float16;
    case GRADWIRE_BFLOAT16:
      return DType::bfloat16;
    default:
      fail(ErrorCode::invalid_argument, "unknown element type ", dtype);
  }
}

inline Device device_from(gradwire_device device) {
  if (device.kind == GRADWIRE_CUDA) return Device::cuda(device.index);
  if (device.kind == GRADWIRE_CPU && device.index == 0) return Device::cpu();
  fail(ErrorCode::invalid_argument, "unknown device of kind ", device.kind, " and index ", device.index);
}

/// A struct that can grow, as long as its caller says that it is.
template <class Struct>
class Sized {
 public:
  using Value = std::remove_const_t<Struct>;

  /// `oldest_size` is the struct's size in the first release that had it.
  Sized(Struct* theirs, std::size_t oldest_size, const char* name)
      : theirs_(theirs), size_(required(theirs, name).size), name_(name) {
    if (size_ < oldest_size || size_ > largest_size || size_ % alignof(Value) != 0) {
      fail(ErrorCode::invalid_argument, name, "->size is ", size_, "; set it to the struct's sizeof");
    }
  }

  /// Fields that the caller lacks are zero. Those that this library lacks must be.
  [[nodiscard]] Value read() const {
    const std::span bytes(reinterpret_cast<const char*>(theirs_), size_);
    if (std::ranges::any_of(bytes.subspan(shared_size()), [](char byte) { return byte != 0; })) {
      fail(ErrorCode::invalid_argument, name_, " sets a field that gradwire ", version(), " does not have");
    }
    Value ours{};
    std::memcpy(&ours, theirs_, shared_size());
    return ours;
  }

  void write(Value ours) const {
    ours.size = size_;
    std::memset(theirs_, 0, size_);
    std::memcpy(theirs_, &ours, shared_size());
  }

 private:
  /// Anything larger is taken for a size that was never set.
  static constexpr std::size_t largest_size = 4096;

  [[nodiscard]] std::size_t shared_size() const { return std::min(size_, sizeof(Value)); }

  Struct* theirs_;
  std::size_t size_;
  const char* name_;
};

}  // namespace gradwire::capi
