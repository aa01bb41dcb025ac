#include "gradwire/dtype.hpp"

#include <array>

#include "core/fail.hpp"

namespace gradwire {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

const Traits& traits_of(DType dtype) {
  static constexpr std::array<Traits, 6> table{
      {{"float32", 4}, {"float16", 2}, {"bfloat16", 2}, {"float64", 8}, {"uint8", 1}, {"int32", 4}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= table.size()) fail(ErrorCode::invalid_argument, "unknown element type ", index);
  return table[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return traits_of(dtype).size; }

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

}  // namespace gradwire
