// Usage: shared_peer DEVICE HANDLE_BYTE...
// Opens a shared buffer, and copies its first half over its second. The exit status is the error's code.

#include <cstdio>
#include <cstdlib>

#include "gradwire/error.hpp"
#include "gradwire/shared_buffer.hpp"

int main(int argc, char** argv) {
  gradwire::SharedBuffer::Handle handle{};
  if (argc != 2 + static_cast<int>(handle.size())) return 100;
  for (std::size_t index = 0; index < handle.size(); ++index) {
    handle[index] = static_cast<std::byte>(std::strtol(argv[2 + index], nullptr, 10));
  }
  try {
    const auto device =
        std::string_view(argv[1]) == "cpu" ? gradwire::Device::cpu() : gradwire::Device::cuda();
    const gradwire::Buffer buffer = gradwire::SharedBuffer::open(handle, device);
    const std::int64_t half = buffer.size() / 2;
    gradwire::copy(buffer.view().slice(0, half), buffer.view().slice(half, half), nullptr);
    gradwire::synchronize(device, nullptr);
    return 0;
  } catch (const gradwire::Error& error) {
    static_cast<void>(std::fprintf(stderr, "shared_peer: %s\n", error.what()));
    return static_cast<int>(error.code());
  }
}
