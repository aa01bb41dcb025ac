add_library(stream_order_tests OBJECT sharing_test.cpp workspace_policy_test.cpp workspace_test.cpp)
target_link_libraries(stream_order_tests PRIVATE gradwire_test_support)
gradwire_test_options(stream_order_tests)

gradwire_test(arrays
  SOURCES array_file_test.cpp convert_test.cpp
  CUDA_SOURCES thrust_test.cpp thrust_user.cu
  USES stream_order_tests)

# The GPU's cases again, on a stand-in whose definitions take the place of the libraries'.
gradwire_test_program(late_gpu SOURCES late_gpu.cpp USES stream_order_tests gradwire_test_main)
add_test(NAME arrays.late_gpu COMMAND late_gpu_test --gtest_filter=*cuda*:-*SharedBuffers*)

# The test looks for it in its own folder.
add_executable(shared_peer shared_peer.cpp)
set_target_properties(shared_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_link_libraries(shared_peer PRIVATE gradwire_arrays)
gradwire_compile_options(shared_peer)
add_dependencies(arrays_test shared_peer)
