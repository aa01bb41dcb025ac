add_library(gradwire_test_ranks STATIC ../support/ranks.cpp)
target_link_libraries(gradwire_test_ranks PUBLIC gradwire_test_support gradwire_comm gradwire_nccl)
gradwire_test_options(gradwire_test_ranks)
if(GRADWIRE_HAS_MPI)
  target_sources(gradwire_test_ranks PRIVATE ../support/ranks_main.cpp ../support/ranks_mpi.cpp)
  target_link_libraries(gradwire_test_ranks PUBLIC gradwire_mpi)
else()
  target_sources(gradwire_test_ranks PRIVATE $<TARGET_OBJECTS:gradwire_test_main>)
endif()

# gradwire_mpi_properties(TEST)
# Keeps the mpirun that TEST starts on this machine's loopback and shared memory. A TEST with "cuda" in its
# name gets the label gpu.
function(gradwire_mpi_properties test)
  set(environment
    GTEST_COLOR=no  # mpirun gives each rank a terminal, and colours would hide the names of skipped cases.
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_osc=^ucx
    OMPI_MCA_btl_vader_single_copy_mechanism=none  # Containers forbid reading another process's memory.
    OMPI_MCA_odls_base_sigkill_timeout=0)          # Otherwise a skip takes seconds.
  set_tests_properties(${test} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 TIMEOUT 600)
  gradwire_own_mpi_folder(${test})
  if(test MATCHES cuda)
    set_tests_properties(${test} PROPERTIES LABELS gpu)
  endif()
endfunction()

# gradwire_mpi_test(TEST RANKS TARGET arguments...)
# Runs a program under mpirun, with those properties.
function(gradwire_mpi_test test ranks target)
  add_test(NAME ${test} COMMAND "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${MPIEXEC_PREFLAGS}
    $<TARGET_FILE:${target}> ${ARGN})
  gradwire_mpi_properties(${test})
endfunction()

# gradwire_ranks_test(NAME SOURCES ... [CUDA_SOURCES ...] [USES targets...])
# A test program for RanksTest. NAME and NAME.cuda run its ranks as threads, along with its other cases.
# NAME.mpi_cpu_2, NAME.mpi_cpu_3, NAME.mpi_cuda_3 and NAME.nccl_cuda_3 run them under mpirun.
function(gradwire_ranks_test name)
  gradwire_test_program(${name} ${ARGN})
  target_link_libraries(${name}_test PRIVATE gradwire_test_ranks)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_filter=-*cuda*)
  add_test(NAME ${name}.cuda COMMAND ${name}_test --gtest_filter=*cuda*)
  set_tests_properties(${name} ${name}.cuda PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
  set_tests_properties(${name}.cuda PROPERTIES LABELS gpu)
  if(GRADWIRE_HAS_MPI)
    foreach(setup mpi_cpu_2 mpi_cpu_3 mpi_cuda_3 nccl_cuda_3)
      string(REGEX MATCH "[0-9]+$" ranks ${setup})
      gradwire_mpi_test(${name}.${setup} ${ranks} ${name}_test --mpi-serialized --gtest_filter=*/${setup})
    endforeach()
  endif()
endfunction()

gradwire_ranks_test(comm
  SOURCES in_process_test.cpp transport_test.cpp watchdog_test.cpp
  CUDA_SOURCES stream_order_test.cpp)

if(GRADWIRE_HAS_MPI)
  gradwire_test_program(mpi SOURCES mpi_test.cpp USES gradwire_test_ranks)
  gradwire_mpi_test(comm.mpi 3 mpi_test --mpi)
  if(GRADWIRE_HAS_CUDA)
    gradwire_test_program(nccl CUDA_SOURCES nccl_test.cpp USES gradwire_test_ranks)
    gradwire_mpi_test(comm.nccl.cuda 3 nccl_test --mpi)
  endif()
endif()

add_subdirectory(failure)
if(GRADWIRE_HAS_CUDA)
  add_subdirectory(contexts)
endif()
