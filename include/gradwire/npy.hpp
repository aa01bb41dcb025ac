#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "gradwire/view.hpp"

namespace gradwire {

/// Reads a NumPy .npy file: versions 1 to 3, any shape, C or Fortran order, either byte order, and float16,
/// float32 or float64. Errors name the file: ErrorCode::io if it cannot be read, else ErrorCode::bad_message.
class NpyReader {
 public:
  /// Reads the header, and checks that the file is exactly as long as the header says.
  explicit NpyReader(const std::filesystem::path& path);
  NpyReader(NpyReader&&) noexcept;
  NpyReader& operator=(NpyReader&&) noexcept;
  ~NpyReader();

  [[nodiscard]] const std::vector<std::int64_t>& shape() const;
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] DType dtype() const;

  /// Fills a CPU view with the elements from `offset` on, counted in C order whatever the file's order. The
  /// view is float32, float64 or of dtype(). A finite value that overflows float32 is an error.
  /// A file in Fortran order is held in memory from the first call on; one in C order never is.
  void read(std::int64_t offset, View target);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Writes a .npy file in C order, piece by piece. The path keeps its old content, or stays absent, until
/// commit() puts the whole file there.
class NpyWriter {
 public:
  /// Throws now if the path cannot be written, or if the file system can tell that it has no room.
  /// `dtype` is float16, float32 or float64.
  NpyWriter(const std::filesystem::path& path, std::span<const std::int64_t> shape, DType dtype);
  NpyWriter(NpyWriter&&) noexcept;
  NpyWriter& operator=(NpyWriter&&) noexcept;
  ~NpyWriter();

  /// Takes a CPU view of the writer's type.
  void append(ConstView elements);

  /// Throws unless every element has been appended.
  void commit();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwire
