#pragma once

#include <string>

#include "cli/refuse.hpp"
#include "gradwire/array_file.hpp"

namespace gradwire::cli {

/// Opens a file of gradients. Integers are refused: a float32 residual could not hold what they lose.
[[nodiscard]] inline ArrayReader open_floats(const std::filesystem::path& path) {
  ArrayReader reader(path);
  const DType dtype = reader.dtype();
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32 &&
      dtype != DType::float64) {
    refuse("'" + path.string() + "' holds " + std::string(name_of(dtype)) +
           ", not float16, bfloat16, float32 or float64; see gradwire convert --dtype");
  }
  return reader;
}

}  // namespace gradwire::cli
