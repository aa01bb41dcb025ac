#include "encode/tensors.hpp"

#include <unordered_set>

#include "core/fail.hpp"
#include "encode/format.hpp"
#include "memory/checks.hpp"

namespace gradwire {

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : "x", size);
  return text;
}

void check_tensors(std::span<const TensorSpec> tensors) {
  std::unordered_set<std::string_view> names;
  std::int64_t total = 0;
  for (const TensorSpec& tensor : tensors) {
    const auto refuse = [&](const auto&... why) {
      fail(ErrorCode::invalid_argument, "tensor \"", tensor.name, "\" ", why...);
    };
    if (!names.insert(tensor.name).second) refuse("is listed twice");
    if (tensor.elements < 0) refuse("has ", tensor.elements, " elements");
    if (tensor.elements > max_total_elements - total) refuse("takes the total past 2^40 elements");
    if (!is_gradient_type(tensor.dtype)) {
      refuse("is ", name_of(tensor.dtype), "; gradients are float32, float16 or bfloat16");
    }
    double product = 1;  // It is exact up to 2^53, and cannot wrap around.
    for (const std::int64_t size : tensor.shape) {
      if (size < 0) refuse("has the size ", size, " in its shape");
      product = size == 0 ? 0 : product * static_cast<double>(size);
    }
    if (!tensor.shape.empty() && product != static_cast<double>(tensor.elements)) {
      refuse("has ", tensor.elements, " elements, but the shape ", shape_text(tensor.shape));
    }
    total += tensor.elements;
  }
}

void check_bits(double bits, double most) {
  if (bits >= min_bits && bits <= most) return;
  fail(ErrorCode::invalid_argument, "bits must be from ", min_bits, " to ", most, ", not ", bits);
}

void check_options(const CodecOptions& options) {
  constexpr auto invalid = ErrorCode::invalid_argument;
  check_bits(options.bits, options.step_size ? max_fixed_step_bits : max_bits);
  if (options.step_size && !native::is_step_size(*options.step_size)) {
    fail(invalid, "step_size must be from 2^-120 to 2^126, not ", *options.step_size);
  }
  if (options.rounding != Rounding::nearest && options.rounding != Rounding::toward_zero) {
    fail(invalid, "unknown rounding ", static_cast<int>(options.rounding));
  }
  const bool is_share = options.decay >= 0 && options.decay <= 1;
  if (!is_share) fail(invalid, "decay must be from 0 to 1, not ", options.decay);
  if (options.threads < 0) fail(invalid, "threads is ", options.threads);
}

void check_view_count(std::size_t tensors, std::size_t views, std::string_view role) {
  if (views != tensors)
    fail(ErrorCode::invalid_argument, "got ", views, " ", role, "s for ", tensors, " tensors");
}

void check_tensor_view(const TensorSpec& tensor, ConstView view, Device device, std::string_view role) {
  const auto refuse = [&](const auto&... why) {
    fail(ErrorCode::invalid_argument, "the ", role, " of \"", tensor.name, "\" ", why...);
  };
  if (view.size != tensor.elements) refuse("has ", view.size, " elements, not ", tensor.elements);
  if (!is_gradient_type(view.dtype)) refuse("is ", name_of(view.dtype), ", not float32, float16 or bfloat16");
  check_memory(view, device, "the ", role, " of \"", tensor.name, "\"");
}

void check_gradient(const TensorSpec& tensor, ConstView view, Device device) {
  check_tensor_view(tensor, view, device, "gradient");
  if (view.dtype != tensor.dtype && view.size > 0) {
    fail(ErrorCode::invalid_argument, "the gradient of \"", tensor.name, "\" is ", name_of(view.dtype),
         ", not ", name_of(tensor.dtype));
  }
}

}  // namespace gradwire
