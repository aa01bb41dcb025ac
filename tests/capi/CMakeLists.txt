gradwire_test(capi SOURCES codec_test.cpp sharer_test.cpp USES gradwire_capi)

add_executable(from_c_test from_c_test.c)
set_target_properties(from_c_test PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_compile_options(from_c_test PRIVATE -Wpedantic)
target_link_libraries(from_c_test PRIVATE gradwire::gradwire m)
gradwire_compile_options(from_c_test)
add_test(NAME capi.from_c COMMAND from_c_test)

add_executable(average_example "${PROJECT_SOURCE_DIR}/examples/average.c")
set_target_properties(average_example PROPERTIES
  C_STANDARD 99 C_EXTENSIONS OFF RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin/tests")
target_compile_options(average_example PRIVATE -Wpedantic)
target_link_libraries(average_example PRIVATE gradwire::gradwire Threads::Threads m)
gradwire_compile_options(average_example)
add_test(NAME capi.example COMMAND average_example)
