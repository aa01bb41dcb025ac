#pragma once

#include <string>

#include "gradwire/view.hpp"

namespace gradwire {

/// Whether `to` has a place for every value of `from`.
[[nodiscard]] bool always_fits(DType from, DType to);

/// The index of the first element that `to` has no place for, or from.size. On a GPU it waits for the stream.
[[nodiscard]] std::int64_t first_misfit(ConstView from, DType to, Stream stream);

/// An element of a CPU view, for an error. A floating-point number gets up to `digits`.
[[nodiscard]] std::string text_of_element(ConstView view, std::int64_t index, int digits = 6);

namespace gpu {
[[nodiscard]] std::int64_t first_misfit(ConstView from, DType to, Stream stream);
void convert(ConstView from, View to, Stream stream);
}  // namespace gpu

}  // namespace gradwire
