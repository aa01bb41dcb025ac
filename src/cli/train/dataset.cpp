#include "cli/train/dataset.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <memory>
#include <string>
#include <system_error>

#include "gradwire/error.hpp"

namespace gradwire::cli::train {
namespace {

namespace fs = std::filesystem;

// Two zero bytes, the code for unsigned bytes, and then the number of dimensions.
constexpr std::int64_t idx_magic = 0x800;

fs::path locate(const fs::path& folder, const std::string& name) {
  for (const char* ending : {"", ".gz"}) {
    fs::path path = folder / (name + ending);
    std::error_code error;
    if (fs::is_regular_file(path, error)) return path;
    if (error == std::errc::permission_denied) {
      throw Error(ErrorCode::io, fmt::format("cannot open {}: {}", path.string(), error.message()));
    }
  }
  throw Error(ErrorCode::io,
              fmt::format("found neither {0} nor {0}.gz in {1}; `sudo apt-get install dataset-fashion-mnist` "
                          "puts Fashion-MNIST in {2}, and --data names another folder",
                          name, folder.string(), packaged_data));
}

/// zlib passes a file that is not compressed through unchanged.
class IdxFile {
 public:
  IdxFile(const fs::path& folder, const std::string& name, int dimensions)
      : path_(locate(folder, name).string()), file_(gzopen(path_.c_str(), "rb"), &gzclose) {
    if (!file_) {
      throw Error(ErrorCode::io,
                  fmt::format("cannot open {}: {}", path_, std::generic_category().message(errno)));
    }
    if (read_number() != idx_magic + dimensions) {
      refuse(fmt::format("it is not an idx file of bytes with {} dimension(s)", dimensions));
    }
  }

  std::int64_t read_number() {
    std::int64_t number = 0;
    for (const std::uint8_t byte : read(4)) number = (number << 8) | byte;
    return number;
  }

  /// Reading past the end also makes zlib verify its checksum.
  std::vector<std::uint8_t> read_rest(std::int64_t count) {
    std::vector<std::uint8_t> bytes = read(count);
    if (std::uint8_t extra = 0; read_some(&extra, 1) != 0) refuse("it is longer than its header says");
    return bytes;
  }

  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(ErrorCode::bad_message, fmt::format("cannot use {}: {}", path_, why));
  }

 private:
  std::vector<std::uint8_t> read(std::int64_t count) {
    constexpr std::int64_t chunk = 1 << 20;
    std::vector<std::uint8_t> bytes;
    for (std::int64_t done = 0; done < count; done += chunk) {
      const auto wanted = static_cast<int>(std::min(chunk, count - done));
      bytes.resize(done + wanted);
      if (read_some(bytes.data() + done, wanted) != wanted) refuse("it ends too early");
    }
    return bytes;
  }

  int read_some(std::uint8_t* target, int count) {
    const int found = gzread(file_.get(), target, count);
    int status = Z_OK;
    static_cast<void>(gzerror(file_.get(), &status));
    if (status == Z_ERRNO) refuse(std::generic_category().message(errno));
    if (status == Z_BUF_ERROR) refuse("it ends too early");
    if (status == Z_DATA_ERROR) refuse("its compressed data is damaged");
    if (status != Z_OK) refuse(zError(status));
    return found;
  }

  std::string path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

Examples load_examples(const fs::path& folder, const std::string& prefix) {
  IdxFile images(folder, prefix + "-images-idx3-ubyte", 3);
  const std::int64_t count = images.read_number();
  const std::int64_t height = images.read_number();
  const std::int64_t width = images.read_number();
  if (count < 1 || count > std::numeric_limits<std::int32_t>::max()) {
    images.refuse(fmt::format("it has {} images, not 1 to 2^31 - 1", count));
  }
  if (height != image_side || width != image_side) {
    images.refuse(fmt::format("its images are {0} x {1}, not {2} x {2}", height, width, image_side));
  }
  Examples examples{.pixels = images.read_rest(count * image_pixels)};

  IdxFile labels(folder, prefix + "-labels-idx1-ubyte", 1);
  if (const std::int64_t found = labels.read_number(); found != count) {
    labels.refuse(fmt::format("it has {} labels for {} images", found, count));
  }
  examples.labels = labels.read_rest(count);
  if (const int largest = std::ranges::max(examples.labels); largest >= classes) {
    labels.refuse(fmt::format("it has the label {}, but the classes are 0 to {}", largest, classes - 1));
  }
  return examples;
}

}  // namespace

std::uint32_t Dataset::checksum() const {
  uLong crc = 0;
  for (const auto* bytes : {&training.pixels, &training.labels, &test.pixels, &test.labels}) {
    crc = crc32_z(crc, bytes->data(), bytes->size());
  }
  return static_cast<std::uint32_t>(crc);
}

Dataset load_dataset(const fs::path& folder) {
  return {load_examples(folder, "train"), load_examples(folder, "t10k")};
}

}  // namespace gradwire::cli::train
