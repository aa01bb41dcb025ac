#pragma once

// Checks on lists of tensors, for everything that takes one.

#include <cstdint>
#include <span>
#include <string_view>

#include "gradwire/codec.hpp"

namespace gradwire {

inline constexpr std::int64_t max_total_elements = std::int64_t{1} << 40;

/// Such as "768x3072".
[[nodiscard]] std::string shape_text(std::span<const std::int64_t> shape);

/// Throws unless names are unique, and lengths, shapes and types are possible.
void check_tensors(std::span<const TensorSpec> tensors);

/// Throws unless the budget is in range.
void check_bits(double bits, double most);

/// Throws unless every option is in range.
void check_options(const CodecOptions& options);

/// Throws unless `view` can hold the tensor on `device`. `role` is "gradient" or "result".
void check_tensor_view(const TensorSpec& tensor, ConstView view, Device device, std::string_view role);

/// Throws unless there is one view for each tensor.
void check_view_count(std::size_t tensors, std::size_t views, std::string_view role);

/// Throws unless `view` fits the tensor and has its type.
void check_gradient(const TensorSpec& tensor, ConstView view, Device device);

}  // namespace gradwire
