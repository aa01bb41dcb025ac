#pragma once

// The files that arrays and messages are kept in. Their errors are ErrorCode::io, and name the path.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <system_error>

namespace gradwire {

namespace detail {

/// Owns a file descriptor, or holds -1.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(-1); }

  void reset(int value) noexcept;
  [[nodiscard]] int get() const { return value_; }

 private:
  int value_ = -1;
};

/// Waits until the folder's names are on the disk, where the file system and the folder's mode allow that.
[[nodiscard]] std::error_code sync_folder(const std::filesystem::path& folder);

}  // namespace detail

/// Throws ErrorCode::invalid_argument for a name such as "s3://bucket/run", which would become a local
/// folder.
void refuse_url(const std::filesystem::path& folder);

/// A regular file, whose length is known in advance.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  void read(std::int64_t offset, std::span<std::byte> target) const;

 private:
  std::filesystem::path path_;
  detail::Descriptor file_;
  std::int64_t bytes_ = 0;
};

/// A file that replaces `path` in one step, or leaves no trace. Until then it has no name, so that it
/// vanishes even with a killed process; where the file system cannot do that, it has a hidden name beside
/// `path`: ".NAME.RANDOM.partial".
class StagedFile {
 public:
  /// `bytes` is the length that it will have. Throws now if the path cannot be written, or has no room.
  StagedFile(std::filesystem::path path, std::int64_t bytes);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile() { discard(); }

  void append(std::span<const std::byte> data);
  /// The contents and the name are on the disk when it returns.
  void commit();

 private:
  void create();
  void discard() noexcept;
  [[noreturn]] void give_up(int error_number);

  std::filesystem::path path_;
  std::filesystem::path target_;  ///< The path with its links resolved.
  std::filesystem::path hidden_;
  bool has_hidden_name_ = false;
  detail::Descriptor file_;
};

}  // namespace gradwire
