# Jobs in which one rank is stopped or killed. failure_test starts them, and reads what the survivors report.
gradwire_test_program(failure SOURCES failure_test.cpp $<TARGET_OBJECTS:gradwire_test_main> USES gradwire_nccl)
target_compile_definitions(failure_test PRIVATE "MPIRUN=\"$<$<BOOL:${GRADWIRE_HAS_MPI}>:${MPIEXEC_EXECUTABLE}>\"")

# The programs of the ranks, which failure_test finds beside itself.
if(GRADWIRE_HAS_MPI)
  gradwire_test_program(mpi_rank SOURCES mpi_rank.cpp USES gradwire_mpi)
  add_dependencies(failure_test mpi_rank_test)
endif()
if(GRADWIRE_HAS_CUDA)
  gradwire_test_program(nccl_rank CUDA_SOURCES nccl_rank.cpp USES gradwire_nccl gradwire_share)
  add_dependencies(failure_test nccl_rank_test)
endif()

add_test(NAME comm.failure.mpi COMMAND failure_test --gtest_filter=MpiJob.*)
gradwire_mpi_properties(comm.failure.mpi)
set_tests_properties(comm.failure.mpi PROPERTIES RUN_SERIAL ON)  # Its ranks wait only 1 s for each other.
foreach(call start all_to_all all_gather all_reduce all_gather_host average)
  add_test(NAME comm.failure.nccl_cuda.${call} COMMAND failure_test --gtest_filter=cuda/*_${call})
  set_tests_properties(comm.failure.nccl_cuda.${call} PROPERTIES LABELS gpu SKIP_RETURN_CODE 77 TIMEOUT 600)
endforeach()
