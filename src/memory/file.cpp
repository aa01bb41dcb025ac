#include "memory/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "core/fail.hpp"

namespace gradwire {
namespace {

[[noreturn]] void cannot(const char* verb, const std::filesystem::path& path, const std::string& why) {
  fail(ErrorCode::io, "cannot ", verb, " '", path.string(), "': ", why);
}

std::string text_of(int error_number) { return std::generic_category().message(error_number); }

void require_regular(const char* verb, const std::filesystem::path& path, const struct stat& status) {
  if (S_ISREG(status.st_mode)) return;
  cannot(verb, path, S_ISDIR(status.st_mode) ? "it is a directory" : "it is not a regular file");
}

std::string proc_path(const detail::Descriptor& file) { return concat("/proc/self/fd/", file.get()); }

}  // namespace

void detail::Descriptor::reset(int value) noexcept {
  if (value_ >= 0) close(value_);
  value_ = value;
}

std::error_code detail::sync_folder(const std::filesystem::path& folder) {
  Descriptor opened;
  opened.reset(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool done = opened.get() < 0 ? errno == EACCES : fsync(opened.get()) == 0 || errno == EINVAL;
  return {done ? 0 : errno, std::generic_category()};
}

void refuse_url(const std::filesystem::path& folder) {
  const std::string& name = folder.native();
  const std::size_t end = name.find_first_of(":/");
  if (end == std::string::npos || std::isalpha(static_cast<unsigned char>(name[0])) == 0) return;
  // Path libraries turn "s3://bucket" into "s3:/bucket", so one slash is enough.
  if (name.compare(end, 2, ":/") != 0) return;
  fail(ErrorCode::invalid_argument, "'", name,
       "' is a URL, but checkpoints need a folder of the file system; mount the storage, or copy the folder "
       "there");
}

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file_.reset(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file_.get() < 0 || fstat(file_.get(), &status) != 0) cannot("read", path_, text_of(errno));
  require_regular("read", path_, status);
  bytes_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> target) const {
  while (!target.empty()) {
    const ssize_t count = pread(file_.get(), target.data(), target.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) cannot("read", path_, count < 0 ? text_of(errno) : "it has shrunk since it was opened");
    offset += count;
    target = target.subspan(static_cast<std::size_t>(count));
  }
}

StagedFile::StagedFile(std::filesystem::path path, std::int64_t bytes) : path_(std::move(path)) {
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (exists) require_regular("write", path_, status);
  if (exists ? access(path_.c_str(), W_OK) != 0 : errno != ENOENT) give_up(errno);

  std::error_code error;
  target_ = std::filesystem::absolute(path_, error);
  if (!error) target_ = std::filesystem::weakly_canonical(target_, error);
  if (error) give_up(error.value());
  std::random_device random;
  std::string name = target_.filename().string();
  if (name.size() > 100) name = "gradwire";  // The hidden name must not pass the file system's limit.
  hidden_ = target_.parent_path() / concat('.', name, '.', random(), '-', random(), ".partial");

  create();
  // Some file systems have no modes, and some cannot reserve room.
  if (exists) static_cast<void>(fchmod(file_.get(), status.st_mode & 0777U));
  if (fallocate(file_.get(), 0, 0, bytes) != 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    give_up(errno);
  }
}

void StagedFile::create() {
  constexpr mode_t mode = 0666;
  file_.reset(open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (file_.get() >= 0 && access(proc_path(file_).c_str(), F_OK) == 0) return;
  file_.reset(open(hidden_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
  if (file_.get() < 0) give_up(errno);
  has_hidden_name_ = true;
}

void StagedFile::append(std::span<const std::byte> data) {
  while (!data.empty()) {
    const ssize_t count = write(file_.get(), data.data(), data.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) give_up(errno);
    data = data.subspan(static_cast<std::size_t>(count));
  }
}

void StagedFile::commit() {
  if (fdatasync(file_.get()) != 0) give_up(errno);
  // A link cannot replace a file, so the way leads through the hidden name.
  if (!has_hidden_name_ &&
      linkat(AT_FDCWD, proc_path(file_).c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    give_up(errno);
  }
  has_hidden_name_ = true;
  if (std::rename(hidden_.c_str(), target_.c_str()) != 0) give_up(errno);
  has_hidden_name_ = false;
  // Naming the file has changed its count of links, which some file systems keep apart from the folder.
  if (fsync(file_.get()) != 0) give_up(errno);
  file_.reset(-1);
  if (const std::error_code error = detail::sync_folder(target_.parent_path())) give_up(error.value());
}

void StagedFile::discard() noexcept {
  file_.reset(-1);
  if (std::exchange(has_hidden_name_, false)) unlink(hidden_.c_str());
}

void StagedFile::give_up(int error_number) {
  discard();
  cannot("write", path_, text_of(error_number));
}

}  // namespace gradwire
