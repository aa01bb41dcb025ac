// The linker sends the modules' calls of dlopen here, so that they find the stand-in in place of the driver.

#include <string_view>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): the linker's names.
extern "C" void* __real_dlopen(const char* name, int flags);

extern "C" void* __wrap_dlopen(const char* name, int flags) {
  return __real_dlopen(name != nullptr && std::string_view(name) == "libcuda.so.1" ? nullptr : name, flags);
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
