target_sources(gradwire_memory PRIVATE
  array_reader.cpp array_writer.cpp file.cpp layout.cpp nd4j_header.cpp npy_header.cpp)
