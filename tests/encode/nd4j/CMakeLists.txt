add_library(nd4j_test_rig STATIC reference.cpp rig.cpp)
target_link_libraries(nd4j_test_rig PUBLIC gradwire_test_support gradwire_nd4j)
gradwire_test_options(nd4j_test_rig)

gradwire_test(nd4j
  SOURCES bad_input_test.cpp codec_test.cpp vectors_test.cpp
  CUDA_SOURCES graph_test.cpp
  USES nd4j_test_rig)
set_source_files_properties(vectors_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "GRADWIRE_ND4J_VECTORS=\"${CMAKE_CURRENT_SOURCE_DIR}/vectors.txt\"")
gradwire_property_test(nd4j_properties SOURCES properties_test.cpp USES nd4j_test_rig)
