gradwire_test(array_files SOURCES npy_test.cpp)
