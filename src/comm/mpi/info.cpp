#include <array>

#include "comm/mpi/communicator.hpp"
#include "gradwire/mpi.hpp"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace gradwire {

MpiInfo mpi_info() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view description = text.data();
  MpiInfo info{.version = std::string(description.substr(0, description.find_first_of(",\n")))};
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
  info.cuda_aware = !comm::mpi_is_running() || MPIX_Query_cuda_support() == 1;
#endif
  return info;
}

}  // namespace gradwire
