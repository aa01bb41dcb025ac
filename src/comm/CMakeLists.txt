gradwire_module(comm
  SOURCES add.cpp agreement.cpp checked_transport.cpp leak.cpp in_process/rendezvous.cpp in_process/transport.cpp
          nccl/watchdog.cpp
  CUDA_SOURCES cuda/add.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)

if(GRADWIRE_HAS_MPI)
  gradwire_module(mpi
    SOURCES mpi/chunked_exchange.cpp mpi/communicator.cpp mpi/info.cpp mpi/leftovers.cpp mpi/transport.cpp
    USES gradwire_comm MPI::MPI_CXX)
  target_compile_definitions(gradwire_mpi PUBLIC GRADWIRE_WITH_MPI)
endif()

# This module always exists. Without NCCL its calls throw the reason.
if(GRADWIRE_HAS_NCCL)
  gradwire_module(nccl
    SOURCES nccl/start.cpp
    CUDA_SOURCES nccl/communicator.cpp nccl/counter.cu nccl/gpu.cpp nccl/transport.cpp
    USES gradwire_comm)
  target_link_libraries(gradwire_nccl PRIVATE NCCL::NCCL)
else()
  gradwire_module(nccl SOURCES nccl/start.cpp nccl/absent.cpp USES gradwire_comm)
  set_source_files_properties(nccl/absent.cpp PROPERTIES
    COMPILE_DEFINITIONS "GRADWIRE_WHY_NO_NCCL=\"${gradwire_why_no_NCCL}\"")
endif()
