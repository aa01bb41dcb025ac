gradwire_test(trainer SOURCES trainer_test.cpp USES gradwire_trainer gradwire_linalg gradwire_share)
target_compile_definitions(trainer_test
  PRIVATE GRADWIRE_SAMPLE_STATE="${CMAKE_CURRENT_SOURCE_DIR}/data/version1.state")
gradwire_test(bench SOURCES bench_test.cpp USES gradwire_bench gradwire_share)
gradwire_test(message_file NO_GPU SOURCES message_file_test.cpp USES gradwire_message_file gradwire_share)
target_compile_definitions(message_file_test
  PRIVATE GRADWIRE_SAMPLE_FILE="${CMAKE_CURRENT_SOURCE_DIR}/data/version1.gw")

# End-to-end tests of the program. The interpreter needs pytest and NumPy.
add_executable(stalled_job stalled_job.cpp)
set_target_properties(stalled_job PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_include_directories(stalled_job PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(stalled_job PRIVATE gradwire_job gradwire::mpi)
gradwire_compile_options(stalled_job)

add_library(faults MODULE faults.cpp)
set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_include_directories(faults PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(faults PRIVATE gradwire::mpi)
gradwire_compile_options(faults)

find_package(ZLIB REQUIRED)
add_executable(pca_example "${PROJECT_SOURCE_DIR}/examples/pca.cpp")
target_link_libraries(pca_example PRIVATE gradwire::linalg gradwire::mpi ZLIB::ZLIB)
gradwire_compile_options(pca_example)
gradwire_optimize_lightly(pca_example)

if(GRADWIRE_HAS_CUDA)
  add_library(profiler MODULE profiler.cpp)
  set_target_properties(profiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
  target_link_libraries(profiler PRIVATE CUDA::toolkit)
  gradwire_compile_options(profiler)
endif()

# On the CPU each file is a test, so that CTest can run them side by side.
list(PREPEND pytest "${Python3_EXECUTABLE}")
add_test(NAME cli.cuda COMMAND ${pytest} "${CMAKE_CURRENT_SOURCE_DIR}" -k cuda)
set(tests cli.cuda)
file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.+)\\.py" "cli.\\1" test "${file}")
  add_test(NAME ${test} COMMAND ${pytest} "${file}" -k "not cuda")
  list(APPEND tests ${test})
endforeach()
set_tests_properties(${tests} PROPERTIES
  ENVIRONMENT "GRADWIRE_PROGRAM=$<TARGET_FILE:gradwire_program>;GRADWIRE_MPIRUN=${MPIEXEC_EXECUTABLE}"
  SKIP_RETURN_CODE 77
  TIMEOUT 900)
gradwire_own_mpi_folder(${tests})
set_tests_properties(cli.cuda PROPERTIES LABELS gpu COST 100)
set_tests_properties(cli.failure PROPERTIES RUN_SERIAL ON)  # Its jobs must start within a short timeout.
