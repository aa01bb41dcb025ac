gradwire_test(encode
  SOURCES backends_test.cpp bad_input_test.cpp codec_rig.cpp format_test.cpp options_test.cpp step_size_test.cpp
  CUDA_SOURCES graph_test.cpp
  USES gradwire_encode)
gradwire_property_test(encode_properties SOURCES codec_rig.cpp properties_test.cpp USES gradwire_encode)
set_tests_properties(encode.cuda PROPERTIES RUN_SERIAL ON COST 1000) # See share.cuda.
