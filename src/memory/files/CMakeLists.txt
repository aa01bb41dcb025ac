target_sources(gradwire_memory PRIVATE file.cpp npy_header.cpp npy_reader.cpp npy_writer.cpp)
