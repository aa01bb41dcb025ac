#include "gradwire/dtype.hpp"

#include "core/fail.hpp"

namespace gradwire {

void detail::refuse_dtype(DType dtype) {
  fail(ErrorCode::invalid_argument, "unknown element type ", static_cast<int>(dtype));
}

std::string_view name_of(DType dtype) {
  static constexpr std::array<std::string_view, detail::ElementTypes::sizes.size()> names{
      "float32", "float16", "bfloat16", "float64", "uint8", "int32",     "int8",      "int16",
      "int64",   "uint16",  "uint32",   "uint64",  "bool",  "complex64", "complex128"};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= names.size()) detail::refuse_dtype(dtype);
  return names[index];
}

}  // namespace gradwire
