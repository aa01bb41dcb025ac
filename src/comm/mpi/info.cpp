#include <dlfcn.h>

#include <array>
#include <sstream>

#include "comm/mpi/communicator.hpp"
#include "gradwire/mpi.hpp"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace gradwire {
namespace {

#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
constexpr bool built_for_cuda = true;
#else
constexpr bool built_for_cuda = false;
#endif

/// Open MPI 4 answers MPIX_Query_cuda_support from its build alone. MPI_T could read the setting too, but
/// starting that loads every plug-in of the library.
[[maybe_unused]] bool cuda_is_switched_off() {
  const auto* const setting = static_cast<const bool*>(dlsym(RTLD_DEFAULT, "opal_cuda_support"));
  return setting != nullptr && !*setting;
}

}  // namespace

std::string comm::short_version(std::string_view description) {
  std::istringstream words{std::string(description.substr(0, description.find_first_of(",\n")))};
  std::string version;
  for (std::string word; words >> word;) {
    if (word == "Version:" || word == "Version" || word == ":") continue;
    version += version.empty() ? word : " " + word;
  }
  return version;
}

std::string comm::why_not_cuda_aware() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) || (defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 40100000)
  if (MPIX_Query_cuda_support() != 1) return "it reports no CUDA support";
  return cuda_is_switched_off() ? "its CUDA support is off; set OMPI_MCA_opal_cuda_support=1" : "";
#else
  return "it does not tell whether it supports CUDA";
#endif
}

MpiInfo mpi_info() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return {.version = comm::short_version(text.data()),
          .cuda_aware = comm::mpi_is_running() ? comm::why_not_cuda_aware().empty() : built_for_cuda};
}

}  // namespace gradwire
