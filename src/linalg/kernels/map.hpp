#pragma once

#include <cstring>

#include "linalg/kernels/operations.hpp"

namespace gradwire::linalg::detail {

/// An element-wise call, as tasks() tasks of one pack that can run in any order.
template <class T, class Operation>
class Map {
 public:
  Map(const MapCall& call, Operation operation)
      : operation_(operation), extent_(call.extent), a_(call.a), b_(call.b), out_(call.out) {
    for (T& value : scalar_.values) {
      if constexpr (gradwire::is_complex<T>) {
        using Part = decltype(value.real);
        value = {static_cast<Part>(call.scalar.real()), static_cast<Part>(call.scalar.imag())};
      } else {
        value = static_cast<T>(call.scalar.real());
      }
    }
    const auto is_plain = [](Strided<T> lines) { return lines.data == nullptr || lines.starts_with_packs(); };
    if (extent_.lines == 1 && is_plain(a_) && is_plain(b_) && is_plain(out_)) {
      plain_packs_ = extent_.length / Pack<T>::size;
    }
    // An input of the other layout is contiguous across lines. In tiles of 32 lines by 4 packs, a warp uses
    // whole 32-byte sectors of both layouts, and a CPU whole cache lines.
    if (extent_.lines >= 16 && (a_.step > 1 || b_.step > 1)) {
      line_bits_ = 5;
      pack_bits_ = 2;
    }
    tiles_across_ = ((packs_in<T>(extent_.length) - 1) >> pack_bits_) + 1;
  }

  [[nodiscard]] std::int64_t tasks() const {
    return ((((extent_.lines - 1) >> line_bits_) + 1) * tiles_across_) << (line_bits_ + pack_bits_);
  }

  /// A task of a call with a single line.
  GRADWIRE_HD void operator()(std::int64_t task) const {
    if (task < plain_packs_) {
      const Pack<T> a = a_.data == nullptr ? scalar_ : a_.packs()[task];
      const Pack<T> b = b_.data == nullptr ? scalar_ : b_.packs()[task];
      out_.packs()[task] = operation_(a, b, {0, task * Pack<T>::size, Pack<T>::size});
    } else {
      run(0, task);
    }
  }

  /// A task of any call.
  GRADWIRE_HD void run_in_tiles(std::int64_t task) const {
    const std::int64_t tile = task >> (line_bits_ + pack_bits_);
    const std::int64_t band = tile / tiles_across_;
    const std::int64_t line = (band << line_bits_) + ((task >> pack_bits_) & ((1 << line_bits_) - 1));
    const std::int64_t pack =
        ((tile - (band * tiles_across_)) << pack_bits_) + (task & ((1 << pack_bits_) - 1));
    if (line < extent_.lines && pack < packs_in<T>(extent_.length)) run(line, pack);
  }

  /// Runs every task, on the CPU. Lines without a stride get a loop that the compiler can vectorise.
  [[gnu::flatten]] void run_in_order() const {
    if (a_.step > 1 || b_.step > 1 || out_.step > 1) {
      for (std::int64_t task = 0, end = tasks(); task < end; ++task) run_in_tiles(task);
      return;
    }
    const std::int64_t whole = extent_.length / Pack<T>::size;
    for (std::int64_t line = 0; line < extent_.lines; ++line) {
      if (whole > 0)
        operation_.with_constant([&](auto operation) { run_whole_packs(operation, line, whole); });
      if (whole < tiles_across_) run(line, whole);
    }
  }

 private:
  GRADWIRE_HD void run(std::int64_t line, std::int64_t pack) const {
    const Place place = place_of<T>(line, pack, extent_.length);
    const Pack<T> a = a_.data == nullptr ? scalar_ : a_.load(place);
    const Pack<T> b = b_.data == nullptr ? scalar_ : b_.load(place);
    out_.store(place, operation_(a, b, place));
  }

  template <class Constant>
  void run_whole_packs(Constant operation, std::int64_t line, std::int64_t count) const {
    const auto first_pack = [&](Strided<T> input) {
      return input.data == nullptr ? scalar_ : input.load({line, 0, Pack<T>::size});
    };
    const auto start = [&](Strided<T> input) { return input.step == 1 ? &input(line, 0) : nullptr; };
    Pack<T> a = first_pack(a_);
    Pack<T> b = first_pack(b_);
    const T* from_a = start(a_);
    const T* from_b = start(b_);
    T* to = &out_(line, 0);
    for (std::int64_t position = 0; position < count * Pack<T>::size; position += Pack<T>::size) {
      if (from_a != nullptr) std::memcpy(&a, from_a + position, sizeof a);
      if (from_b != nullptr) std::memcpy(&b, from_b + position, sizeof b);
      const Pack<T> result = operation(a, b, {line, position, Pack<T>::size});
      std::memcpy(to + position, &result, sizeof result);
    }
  }

  Pack<T> scalar_{};
  Operation operation_;
  Extent extent_;
  Strided<T> a_;
  Strided<T> b_;
  Strided<T> out_;
  std::int64_t plain_packs_ = 0;  // The first tasks, which are whole, aligned packs of a single line.
  std::int64_t tiles_across_ = 0;
  int line_bits_ = 0;
  int pack_bits_ = 0;
};

/// Calls `body` with the call's Map.
template <class Body>
void with_map(const MapCall& call, const Body& body) {
  if (call.dtype == DType::complex64) return body(Map<ComplexParts<float>, CopyPack>(call, {call.copying}));
  if (call.dtype == DType::complex128) return body(Map<ComplexParts<double>, CopyPack>(call, {call.copying}));
  with_real_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    if (call.kind == MapCall::Kind::copy) return body(Map<T, CopyPack>(call, {call.copying}));
    if (call.kind == MapCall::Kind::unary) return body(Map<T, UnaryPack>(call, {call.unary}));
    body(Map<T, BinaryPack>(call, {call.binary}));
  });
}

}  // namespace gradwire::linalg::detail
