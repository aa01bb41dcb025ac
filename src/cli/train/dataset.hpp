#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace gradwire::cli::train {

inline constexpr std::int64_t image_side = 28;
inline constexpr std::int64_t image_pixels = image_side * image_side;
inline constexpr std::int64_t classes = 10;

/// Where Debian's and Ubuntu's dataset-fashion-mnist puts the files.
inline constexpr const char* packaged_data = "/usr/share/datasets/fashion-mnist";

struct Examples {
  std::vector<std::uint8_t> pixels;  ///< Image after image.
  std::vector<std::uint8_t> labels;  ///< Each below `classes`.

  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(labels.size()); }
};

struct Dataset {
  Examples training;
  Examples test;

  /// A CRC-32 of the contents, whether or not the files were compressed.
  [[nodiscard]] std::uint32_t checksum() const;
};

/// Reads the four idx files of Fashion-MNIST, each either NAME or NAME.gz. Each set has from 1 to 2^31 - 1
/// examples. Memory grows with what a file really holds, not with what its header claims.
[[nodiscard]] Dataset load_dataset(const std::filesystem::path& folder);

}  // namespace gradwire::cli::train
