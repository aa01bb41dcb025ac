#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

#include "gradwire/device.hpp"
#include "gradwire/dtype.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

namespace detail {
void check_range(std::int64_t offset, std::int64_t count, std::int64_t size);
void check_dtype(DType wanted, DType found);
}  // namespace detail

/// Contiguous elements that someone else owns, with their type and the device that they lie on.
template <class Void>
struct BasicView {
  template <class T>
  using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;

  Void* data = nullptr;
  std::int64_t size = 0;  ///< In elements.
  DType dtype = DType::float32;
  Device device;

  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size) * size_of(dtype); }

  /// The data as T. Throws if T is not the element type.
  template <class T>
  [[nodiscard]] Element<T>* as() const {
    detail::check_dtype(dtype_of<T>(), dtype);
    return static_cast<Element<T>*>(data);
  }

  /// Throws if the range is not inside this view.
  [[nodiscard]] BasicView slice(std::int64_t offset, std::int64_t count) const {
    detail::check_range(offset, count, size);
    const std::size_t skipped = static_cast<std::size_t>(offset) * size_of(dtype);
    return {static_cast<Element<std::byte>*>(data) + skipped, count, dtype, device};
  }

  [[nodiscard]] BasicView as_bytes() const {
    return {data, static_cast<std::int64_t>(bytes()), DType::uint8, device};
  }

  // NOLINTNEXTLINE(google-explicit-constructor): adding const is always safe.
  template <class To, class = std::enable_if_t<std::is_same_v<To, const void> && !std::is_const_v<Void>>>
  operator BasicView<To>() const {
    return {data, size, dtype, device};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

template <class T>
[[nodiscard]] auto view_of(T* data, std::int64_t size, Device device) {
  return std::conditional_t<std::is_const_v<T>, ConstView, View>{data, size, dtype_of<T>(), device};
}

/// A view of a vector, array or span in host memory.
template <class Range>
[[nodiscard]] auto view_of(Range& range) {
  return view_of(std::data(range), static_cast<std::int64_t>(std::size(range)), Device::cpu());
}

/// Copies between views of one type and size, on any devices, in stream order. Host memory must stay alive,
/// and a host target is complete only, once the stream has been synchronised.
void copy(ConstView from, View to, Stream stream);

/// Like copy, between any two types, on one device. Each value becomes the nearest of the target's type, with
/// ties to even. If the target has no place for one, the call names it and changes nothing: that is a finite
/// value out of range (for bool, 0 to 1), inf or NaN for an integer, or an imaginary part for a real type.
/// On a GPU it waits for `stream`, to check that, unless the types alone rule it out. The views must not
/// overlap.
void convert(ConstView from, View to, Stream stream);

/// Sets every byte to zero, in stream order.
void zero(View view, Stream stream);

}  // namespace gradwire

#pragma GCC visibility pop
