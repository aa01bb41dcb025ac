#pragma once

#include <cstdint>

#include "arrays/number.hpp"
#include "linalg/backend.hpp"

// The kernels are written once, for the CPU and the GPU. Their unit of work is 16 bytes of one line.
namespace gradwire::linalg::detail {

template <class T>
struct alignas(16) Pack {
  static constexpr int size = 16 / sizeof(T);

  T values[size];
};

GRADWIRE_HD bool is_pack_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
}

template <class T>
GRADWIRE_HD std::int64_t packs_in(std::int64_t length) {
  return (length + Pack<T>::size - 1) / Pack<T>::size;
}

/// The first `count` elements of a pack, which start at `position` of a line.
struct Place {
  std::int64_t line;
  std::int64_t position;
  int count;
};

template <class T>
GRADWIRE_HD Place place_of(std::int64_t line, std::int64_t pack, std::int64_t length) {
  const std::int64_t position = pack * Pack<T>::size;
  const std::int64_t left = length - position;
  return {line, position, left < Pack<T>::size ? static_cast<int>(left) : Pack<T>::size};
}

/// Lines with their type.
template <class T>
struct Strided {
  T* data;
  std::int64_t line_stride;
  std::int64_t step;

  explicit Strided(Lines lines)
      : data(static_cast<T*>(const_cast<void*>(lines.data))),
        line_stride(lines.line_stride),
        step(lines.step) {}

  GRADWIRE_HD T& operator()(std::int64_t line, std::int64_t position) const {
    return data[(line * line_stride) + (position * step)];
  }

  /// Whether packs() reaches the first line.
  [[nodiscard]] bool starts_with_packs() const { return step == 1 && is_pack_aligned(data); }
  [[nodiscard]] GRADWIRE_HD Pack<T>* packs() const { return reinterpret_cast<Pack<T>*>(data); }

  [[nodiscard]] GRADWIRE_HD Pack<T> load(Place place) const {
    const T* first = &(*this)(place.line, place.position);
    if (is_whole_pack(first, place)) return *reinterpret_cast<const Pack<T>*>(first);
    Pack<T> pack{};
    for (int i = 0; i < Pack<T>::size; ++i) {
      if (i < place.count) pack.values[i] = first[i * step];
    }
    return pack;
  }

  GRADWIRE_HD void store(Place place, const Pack<T>& pack) const {
    T* first = &(*this)(place.line, place.position);
    if (is_whole_pack(first, place)) {
      *reinterpret_cast<Pack<T>*>(first) = pack;
      return;
    }
    for (int i = 0; i < Pack<T>::size; ++i) {
      if (i < place.count) first[i * step] = pack.values[i];
    }
  }

 private:
  GRADWIRE_HD bool is_whole_pack(const T* first, Place place) const {
    return step == 1 && place.count == Pack<T>::size && is_pack_aligned(first);
  }
};

/// Calls `body` with a value of `dtype`, which is float32 or float64.
template <class Body>
void with_real_type(DType dtype, const Body& body) {
  if (dtype == DType::float32) return body(float{});
  body(double{});
}

}  // namespace gradwire::linalg::detail
