gradwire_test(memory SOURCES buffer_test.cpp)
