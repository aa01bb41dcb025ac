# The real CUDA host code of all modules, on a stand-in for a node with several GPUs. It needs no GPU.

# The linker takes no function from CUDA's static runtime that this library has.
add_library(stand_in_node SHARED)
gradwire_sources(stand_in_node CUDA_SOURCES node.cpp)
target_include_directories(stand_in_node PRIVATE ../..)
gradwire_compile_options(stand_in_node)
target_link_options(stand_in_node INTERFACE LINKER:--wrap=dlopen)

set(sources contexts_test.cpp driver.cpp)
set(uses stand_in_node gradwire_capi)
if(GRADWIRE_HAS_NCCL)
  list(APPEND sources nccl_test.cpp)
  list(APPEND uses NCCL::NCCL)
endif()
if(GRADWIRE_HAS_LINALG)
  list(APPEND sources linalg_test.cpp)
  list(APPEND uses gradwire_linalg)
endif()
if(GRADWIRE_HAS_MPI)
  list(APPEND sources mpi_test.cpp)
endif()
gradwire_test_program(contexts CUDA_SOURCES ${sources} USES ${uses} gradwire_test_ranks)

add_test(NAME comm.contexts COMMAND contexts_test --gtest_filter=-MpiOnGpus.*)
set_tests_properties(comm.contexts PROPERTIES TIMEOUT 600)
if(GRADWIRE_HAS_MPI)
  gradwire_mpi_test(comm.contexts.mpi 3 contexts_test --mpi --gtest_filter=MpiOnGpus.*)
endif()
