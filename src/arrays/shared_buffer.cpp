#include "gradwire/shared_buffer.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <filesystem>
#include <limits>
#include <random>
#include <utility>

#include "arrays/mapping.hpp"
#include "core/fail.hpp"
#include "memory/file.hpp"
#include "memory/gpu_memory.hpp"

// The owner keeps a nameless file open, which others reach through /proc. So nothing is left behind by a
// process that is killed. The file holds the CPU's memory; for a GPU's it only proves that it still exists.
namespace gradwire {
namespace {

constexpr auto invalid = ErrorCode::invalid_argument;
constexpr std::array<char, 4> magic{'G', 'W', 'S', 'B'};
constexpr std::uint8_t handle_version = 1;

struct Ticket {
  std::array<char, 4> magic;
  std::uint8_t version;
  DType dtype;
  std::uint16_t on_gpu;
  std::int32_t process;
  std::int32_t descriptor;
  std::uint64_t token;  ///< In the file's name, since process and descriptor numbers are used again.
  std::int64_t size;
  gpu::IpcHandle ipc;
  std::array<std::byte, 32> unused;
};

struct Owner {
  Buffer memory;
  detail::Descriptor file;
};

std::string file_name(const Ticket& ticket) { return concat("gradwire-", ticket.token, "-shared"); }

std::size_t bytes_of(DType dtype, std::int64_t size) {
  constexpr std::int64_t most_bytes = std::numeric_limits<std::int64_t>::max() / 2;
  if (size < 1 || size > most_bytes / static_cast<std::int64_t>(size_of(dtype))) {
    fail(invalid, "a shared buffer cannot hold ", size, " ", name_of(dtype), " elements");
  }
  return static_cast<std::size_t>(size) * size_of(dtype);
}

[[noreturn]] void refuse(const Ticket& ticket, const std::error_code& error) {
  fail(ErrorCode::unavailable, "cannot open the buffer that process ", ticket.process, " shared: ",
       error && error != std::errc::no_such_file_or_directory
           ? error.message()
           : "it has been freed, or the process has ended or is on another node");
}

void require_file(const Ticket& ticket, const std::string& link) {
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(link, error);
  if (target.find(file_name(ticket)) == std::string::npos) refuse(ticket, error);
}

}  // namespace

SharedBuffer::SharedBuffer(Device device, DType dtype, std::int64_t size) {
  const std::size_t bytes = bytes_of(dtype, size);
  require_available(device);
  std::random_device random;
  Ticket ticket{.magic = magic,
                .version = handle_version,
                .dtype = dtype,
                .on_gpu = static_cast<std::uint16_t>(device.is_cuda()),
                .process = getpid(),
                .token = (std::uint64_t{random()} << 32U) | random(),
                .size = size};
  const auto owner = std::make_shared<Owner>();
  owner->file.reset(memfd_create(file_name(ticket).c_str(), MFD_CLOEXEC));
  ticket.descriptor = owner->file.get();
  if (ticket.descriptor < 0 || ftruncate(ticket.descriptor, static_cast<off_t>(bytes)) != 0) {
    fail(ErrorCode::io, "cannot make shared memory: ", std::generic_category().message(errno));
  }
  if (device.is_cuda()) {
    // CUDA shares whole pages, which a smaller allocation would have in common with unrelated ones.
    constexpr std::size_t page = 2 << 20;
    owner->memory =
        Buffer::zeros(device, DType::uint8, static_cast<std::int64_t>((bytes + page - 1) / page * page));
    ticket.ipc = gpu::export_memory(device, owner->memory.view().data);
  } else {
    owner->memory = map_descriptor(ticket.descriptor, bytes, "shared memory");
  }
  buffer_ = Buffer::borrowed({owner->memory.view().data, size, dtype, device}, owner);
  handle_ = std::bit_cast<Handle>(ticket);
}

Buffer SharedBuffer::open(const Handle& handle, Device device) {
  const auto ticket = std::bit_cast<Ticket>(handle);
  if (ticket.magic != magic) fail(ErrorCode::bad_message, "this is not the handle of a shared buffer");
  if (ticket.version != handle_version) {
    fail(ErrorCode::bad_message, "the shared buffer's handle has the unknown version ", int{ticket.version});
  }
  const std::size_t bytes = bytes_of(ticket.dtype, ticket.size);
  if ((ticket.on_gpu != 0) != device.is_cuda()) {
    fail(invalid, "the shared buffer is on ", ticket.on_gpu != 0 ? "a GPU" : "the CPU", ", not on ",
         name_of(device));
  }
  require_available(device);

  const std::string link = concat("/proc/", ticket.process, "/fd/", ticket.descriptor);
  require_file(ticket, link);
  if (ticket.process == getpid()) fail(invalid, "this process made the shared buffer; use a slice of it");
  detail::Descriptor file;
  file.reset(::open(link.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) refuse(ticket, {errno, std::generic_category()});
  require_file(ticket, concat("/proc/self/fd/", file.get()));
  if (std::cmp_not_equal(status.st_size, bytes)) {
    fail(ErrorCode::bad_message, "the handle says ", bytes, " bytes, but the shared buffer has ",
         status.st_size);
  }

  if (device.is_cuda()) {
    const std::shared_ptr<void> memory = gpu::import_memory(device, ticket.ipc);
    return Buffer::borrowed({memory.get(), ticket.size, ticket.dtype, device}, memory);
  }
  const auto mapped = std::make_shared<Buffer>(map_descriptor(file.get(), bytes, "shared memory"));
  return Buffer::borrowed({mapped->view().data, ticket.size, ticket.dtype, device}, mapped);
}

}  // namespace gradwire
