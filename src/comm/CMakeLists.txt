gradwire_module(comm
  SOURCES add.cpp callback.cpp checked_transport.cpp in_process.cpp meeting.cpp nccl/watchdog.cpp staging.cpp together.cpp
  CUDA_SOURCES cuda/add.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::memory)

if(GRADWIRE_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 REQUIRED COMPONENTS CXX)
  gradwire_module(mpi
    SOURCES mpi/communicator.cpp mpi/courier.cpp mpi/info.cpp mpi/transport.cpp
    USES gradwire::comm MPI::MPI_CXX)
  target_compile_definitions(gradwire_mpi PUBLIC GRADWIRE_WITH_MPI)
endif()

# gradwire::nccl always exists. Without NCCL its calls throw this reason.
set(oldest_nccl 2.18)
set(why_no_nccl "")
if(NOT GRADWIRE_NCCL)
  set(why_no_nccl "this build of gradwire has GRADWIRE_NCCL off")
elseif(NOT GRADWIRE_HAS_CUDA)
  set(why_no_nccl "this build of gradwire has no CUDA back end")
else()
  find_package(NCCL ${oldest_nccl} QUIET)
  if(NOT NCCL_FOUND)
    set(why_no_nccl "the build found no NCCL ${oldest_nccl} or newer (install libnccl-dev, or set NCCL_ROOT)")
  endif()
endif()

if(NOT why_no_nccl)
  gradwire_module(nccl
    SOURCES nccl/start.cpp
    CUDA_SOURCES nccl/communicator.cpp nccl/counter.cu nccl/gpu.cpp nccl/transport.cpp
    USES gradwire::comm)
  target_link_libraries(gradwire_nccl PRIVATE NCCL::NCCL)
  message(STATUS "gradwire: NCCL ${NCCL_VERSION}")
elseif(GRADWIRE_NCCL AND NOT GRADWIRE_NCCL STREQUAL "AUTO")
  message(FATAL_ERROR "GRADWIRE_NCCL is ON, but ${why_no_nccl}")
else()
  gradwire_module(nccl SOURCES nccl/start.cpp nccl/absent.cpp USES gradwire::comm)
  target_compile_definitions(gradwire_nccl PRIVATE "GRADWIRE_WHY_NO_NCCL=\"${why_no_nccl}\"")
  message(STATUS "gradwire: no NCCL, because ${why_no_nccl}")
endif()
