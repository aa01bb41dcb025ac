gradwire_test(memory SOURCES buffer_test.cpp convert_test.cpp workspace_test.cpp)
add_subdirectory(files)
