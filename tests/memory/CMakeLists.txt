gradwire_test(memory
  SOURCES buffer_test.cpp convert_test.cpp sharing_test.cpp workspace_policy_test.cpp workspace_test.cpp
  CUDA_SOURCES thrust_test.cpp thrust_user.cu)

# The test looks for it in its own folder.
add_executable(shared_peer shared_peer.cpp)
set_target_properties(shared_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_link_libraries(shared_peer PRIVATE gradwire::memory)
gradwire_compile_options(shared_peer)
add_dependencies(memory_test shared_peer)

add_subdirectory(files)
