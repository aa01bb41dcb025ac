gradwire_test(array_files SOURCES array_file_test.cpp)
