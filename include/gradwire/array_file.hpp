#pragma once

// Arrays in NumPy's and ND4J's files. Elements are counted in C order, whatever the order in the file.
// Errors name the file. One that cannot be read or written gives ErrorCode::io, and one that is damaged or
// holds something else gives ErrorCode::bad_message.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "gradwire/buffer.hpp"

#pragma GCC visibility push(default)

namespace gradwire {

enum class ArrayFormat : std::uint8_t {
  npy,            ///< Every type but bfloat16.
  nd4j,           ///< The stream of Nd4j.write. Every type but the complex ones.
  nd4j_buffer,    ///< The stream of DataBuffer.write. It has no shape, and is read as one dimension.
  nd4j32,         ///< As nd4j, with ND4J 0.9's 32-bit lengths: float16, float32, float64 or int32.
                  ///< The arrays of ND4J 0.4 and before are read as this format too.
  nd4j32_buffer,  ///< The same for a bare buffer, as nd4j_buffer has it.
};

/// "npy", "nd4j", "nd4j-buffer", "nd4j32" or "nd4j32-buffer".
[[nodiscard]] std::string_view name_of(ArrayFormat format);

/// npy for a name that ends in ".npy", and nd4j for one in ".bin" or ".nd4j", in capitals or not. Any other
/// name is ErrorCode::invalid_argument.
[[nodiscard]] ArrayFormat format_for(const std::filesystem::path& path);

struct ArrayReadOptions {
  /// The file's elements are the bits of bfloat16 numbers. NumPy has no such type, and saves them as raw
  /// bytes
  /// ("V2") or through a view of uint16 or int16. A file of any other type is refused.
  bool as_bfloat16 = false;
};

/// Reads a file of any format, which it recognises by content. For one thread at a time.
class ArrayReader {
 public:
  /// Reads the header, and checks that the file is exactly as long as the header says.
  explicit ArrayReader(const std::filesystem::path& path);
  ArrayReader(const std::filesystem::path& path, const ArrayReadOptions& options);
  ArrayReader(ArrayReader&&) noexcept;
  ArrayReader& operator=(ArrayReader&&) noexcept;
  ~ArrayReader();

  [[nodiscard]] ArrayFormat format() const;
  [[nodiscard]] const std::vector<std::int64_t>& shape() const;
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] DType dtype() const;

  /// Fills a view, on any device, with the elements from `offset` on. On a GPU it follows the work on
  /// `stream`, and is complete on return. Another type than dtype() follows the rule of convert(): a value
  /// that does not fit is ErrorCode::invalid_argument, and leaves all of `target` unchanged.
  /// A file in C order is never held in host memory; any other is, from the first call on.
  void read(std::int64_t offset, View target, Stream stream);

 private:
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

/// Writes a file in C order, piece by piece. The path keeps its old content, or stays absent, until commit()
/// puts the whole file there.
class ArrayWriter {
 public:
  /// Throws now if the format has no place for the type or the shape, if the path cannot be written, or if
  /// the file system can tell that it has no room.
  ArrayWriter(const std::filesystem::path& path, const std::vector<std::int64_t>& shape, DType dtype,
              ArrayFormat format);
  ArrayWriter(ArrayWriter&&) noexcept;
  ArrayWriter& operator=(ArrayWriter&&) noexcept;
  ~ArrayWriter();

  /// Takes a view of the writer's type, on any device. On a GPU it waits for the work on `stream`.
  void append(ConstView elements, Stream stream);

  /// Throws unless every element has been appended.
  void commit();

 private:
  struct [[gnu::visibility("hidden")]] Impl;
  std::unique_ptr<Impl> impl_;
};

struct Array {
  Buffer data;
  std::vector<std::int64_t> shape;  ///< Empty for a scalar.
};

/// Replaces the file in one step, in the format_for() its name. On a GPU it waits for the work on `stream`.
void save(const std::filesystem::path& path, ConstView data, const std::vector<std::int64_t>& shape,
          Stream stream);

/// The whole array in the file's type. It is complete, for every stream, when the call returns.
[[nodiscard]] Array load(const std::filesystem::path& path, Device device);

}  // namespace gradwire

#pragma GCC visibility pop
