#include "linalg/cuda/lazy_load.hpp"

#include <cublas_v2.h>
#include <cusolverDn.h>
#include <dlfcn.h>

#include "core/fail.hpp"

namespace gradwire::linalg::detail {
namespace {

/// From the loader's path, or else from the toolkit that built this. It is never closed.
void* open_library(const char* stem, int version) {
  const std::string name = concat("lib", stem, ".so.", version);
  if (void* library = dlopen(name.c_str(), RTLD_NOW)) return library;
  const std::string why = dlerror();
  if (void* library = dlopen((GRADWIRE_TOOLKIT_LIBRARIES "/" + name).c_str(), RTLD_NOW)) return library;
  fail(ErrorCode::unavailable, "linear algebra on a GPU needs ", name, " on LD_LIBRARY_PATH: ", why);
}

void* handle_of(CudaLibrary library) {
  static void* const cublas = open_library("cublas", CUBLAS_VER_MAJOR);
  if (library == CudaLibrary::cublas) return cublas;
  static void* const cusolver = open_library("cusolver", CUSOLVER_VER_MAJOR);
  return cusolver;
}

}  // namespace

void* find_function(CudaLibrary library, const char* name) {
  void* function = dlsym(handle_of(library), name);
  if (function == nullptr) fail(ErrorCode::unavailable, "the installed CUDA libraries have no ", name);
  return function;
}

}  // namespace gradwire::linalg::detail
