# Tests of the checks themselves: empty filters, and CI's list of skips.
gradwire_test_program(outcomes SOURCES outcomes_test.cpp USES gradwire_test_ranks)
add_test(NAME checks COMMAND "${Python3_EXECUTABLE}" ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}")
gradwire_mpi_properties(checks)
set_property(TEST checks APPEND PROPERTY ENVIRONMENT
  "GRADWIRE_OUTCOMES=$<TARGET_FILE:outcomes_test>" "CTEST_COMMAND=${CMAKE_CTEST_COMMAND}"
  "GRADWIRE_MPIRUN=$<$<BOOL:${GRADWIRE_HAS_MPI}>:${MPIEXEC_EXECUTABLE}>")
