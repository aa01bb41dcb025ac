gradwire_test(memory SOURCES buffer_test.cpp npy_test.cpp workspace_test.cpp)
