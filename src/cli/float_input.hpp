#pragma once

#include <string>

#include "cli/flags.hpp"
#include "cli/refuse.hpp"
#include "gradwire/array_file.hpp"

namespace gradwire::cli {

/// Declares the flags of every subcommand that reads an array.
inline void declare_read_options(Flags& flags, ArrayReadOptions& options) {
  flags.toggle("--as-bfloat16", options.as_bfloat16,
               "The input's uint16, int16 or raw (V2) elements are the bits of bfloat16 numbers");
}

[[nodiscard]] inline bool is_real_float(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

/// Whether the type is one in which NumPy's users keep the bits of bfloat16.
[[nodiscard]] inline bool may_hide_bfloat16(DType dtype) {
  return dtype == DType::uint16 || dtype == DType::int16;
}

/// Opens a file of gradients. Integers are refused: a float32 residual could not hold what they lose. The
/// error does not advise converting them, since they may be a view of floating-point bits.
[[nodiscard]] inline ArrayReader open_floats(const std::filesystem::path& path,
                                             const ArrayReadOptions& options) {
  ArrayReader reader(path, options);
  const DType dtype = reader.dtype();
  if (!is_real_float(dtype)) {
    refuse("'" + path.string() + "' holds " + std::string(name_of(dtype)) +
           ", not float16, bfloat16, float32 or float64" +
           (may_hide_bfloat16(dtype) ? ". If it is a view of bfloat16, give --as-bfloat16" : ""));
  }
  return reader;
}

}  // namespace gradwire::cli
