#include "arrays/convert.hpp"

#include <iomanip>

#include "arrays/number.hpp"
#include "core/fail.hpp"
#include "gradwire/buffer.hpp"
#include "memory/checks.hpp"

namespace gradwire {
namespace {

/// The values of a type that are the first not to fit another.
template <class T>
std::array<Number, 4> extremes_of(T /*type*/) {
  if constexpr (std::is_integral_v<T>) {
    return {number_of(std::numeric_limits<T>::min()), number_of(std::numeric_limits<T>::max())};
  } else {
    const auto largest = [](auto part) -> double {
      if constexpr (is_short_float<decltype(part)>) {
        return widen(narrow<decltype(part)>(std::numeric_limits<float>::max()));
      } else {
        return std::numeric_limits<decltype(part)>::max();
      }
    };
    const Number not_a_number{.real = std::numeric_limits<double>::quiet_NaN()};
    if constexpr (is_complex<T>) {
      return {not_a_number, {.real = largest(T{}.real)}, {.imaginary = 1}};
    } else {
      return {not_a_number, {.real = largest(T{})}};
    }
  }
}

/// Calls `loop` with the types. Those of the usual pairs are constants, so that it compiles without switches.
template <class Loop>
void with_usual_pairs(DType from, DType to, Loop loop) {
  const auto try_pair = [&](auto usual_from, auto usual_to) {
    if (from != usual_from || to != usual_to) return false;
    loop(usual_from, usual_to);
    return true;
  };
  constexpr std::integral_constant<DType, DType::float32> single;
  const auto try_both_ways = [&](auto other) { return try_pair(other, single) || try_pair(single, other); };
  if (try_both_ways(std::integral_constant<DType, DType::float64>{})) return;
  if (try_pair(std::integral_constant<DType, DType::float16>{}, single)) return;
  if (try_pair(std::integral_constant<DType, DType::bfloat16>{}, single)) return;
  if (try_pair(std::integral_constant<DType, DType::uint8>{}, single)) return;
  loop(from, to);
}

void check_pair(ConstView from, ConstView to) {
  if (from.size != to.size || from.device != to.device) {
    fail(ErrorCode::invalid_argument, "cannot convert ", from.size, " elements on ", name_of(from.device),
         " to ", to.size, " on ", name_of(to.device));
  }
  if (overlap(from, to)) fail(ErrorCode::invalid_argument, "a conversion's source and target overlap");
}

}  // namespace

bool always_fits(DType from, DType to) {
  const auto extremes = with_element_type(from, [](auto type) { return extremes_of(type); });
  return std::ranges::all_of(extremes, [to](const Number& number) { return fits(number, to); });
}

std::int64_t first_misfit(ConstView from, DType to, Stream stream) {
  if (from.device.is_cuda()) return gpu::first_misfit(from, to, stream);
  std::int64_t misfit = 0;
  with_usual_pairs(from.dtype, to, [&](auto source, auto target) __attribute__((flatten)) {
    std::int64_t index = 0;
    while (index < from.size && fits(read_number(from.data, source, index), target)) ++index;
    misfit = index;
  });
  return misfit;
}

std::string text_of_element(ConstView view, std::int64_t index, int digits) {
  const Number number = read_number(view.data, view.dtype, index);
  if (number.is_integer) return concat(number.negative ? "-" : "", number.magnitude);
  const auto precision = std::setprecision(digits);
  return number.imaginary == 0 ? concat(precision, number.real)
                               : concat(precision, number.real, std::showpos, number.imaginary, "i");
}

void convert(ConstView from, View to, Stream stream) {
  check_pair(from, to);
  if (from.dtype == to.dtype) {
    copy(from, to, stream);
    return;
  }
  if (from.size == 0) return;
  if (!always_fits(from.dtype, to.dtype)) {
    if (const std::int64_t index = first_misfit(from, to.dtype, stream); index < from.size) {
      const Buffer misfit = Buffer::copy_of(from.slice(index, 1), Device::cpu());
      fail(ErrorCode::invalid_argument, "element ", index, " is ",
           text_of_element(misfit.view(), 0, std::numeric_limits<double>::max_digits10), ", which ",
           name_of(to.dtype), " cannot hold");
    }
  }
  if (to.device.is_cuda()) {
    gpu::convert(from, to, stream);
    return;
  }
  with_usual_pairs(from.dtype, to.dtype, [=](auto source, auto target) __attribute__((flatten)) {
    for (std::int64_t index = 0; index < from.size; ++index) {
      write_number(read_number(from.data, source, index), to.data, target, index);
    }
  });
}

}  // namespace gradwire
