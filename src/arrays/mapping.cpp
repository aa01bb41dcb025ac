#include "arrays/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "core/fail.hpp"
#include "memory/file.hpp"

namespace gradwire {
namespace {

[[noreturn]] void refuse(const char* action, const std::string& name, int error_number) {
  fail(error_number == ENOMEM ? ErrorCode::out_of_memory : ErrorCode::io, "cannot ", action, " ", name, ": ",
       std::generic_category().message(error_number));
}

/// So that a full disk is an error now, and not a signal later.
void reserve_file(int descriptor, std::size_t bytes, const std::string& name) {
  int error_number = EINTR;
  while (error_number == EINTR) error_number = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
  if (error_number != 0) refuse(concat("find room for ", bytes, " bytes in").c_str(), name, error_number);
}

}  // namespace

Buffer map_descriptor(int descriptor, std::size_t bytes, const std::string& name) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) refuse("map", name, errno);
  std::shared_ptr<void> owner(data, [bytes](void* mapped) { munmap(mapped, bytes); });
  return Buffer::borrowed({data, static_cast<std::int64_t>(bytes), DType::uint8, Device::cpu()},
                          std::move(owner));
}

Buffer map_file(const std::filesystem::path& path, std::size_t bytes) {
  const std::string name = concat(path);
  detail::Descriptor file;
  file.reset(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK | (bytes > 0 ? O_CREAT : 0), 0666));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) refuse("open", name, errno);
  if (!S_ISREG(status.st_mode)) fail(ErrorCode::io, "cannot map ", name, ": it is not a regular file");
  if (bytes == 0) bytes = static_cast<std::size_t>(status.st_size);
  if (bytes < Buffer::alignment) {
    fail(ErrorCode::invalid_argument, "cannot map ", name, ": it has only ", bytes, " bytes; give a size");
  }
  reserve_file(file.get(), bytes, name);
  return map_descriptor(file.get(), bytes, name);
}

}  // namespace gradwire
