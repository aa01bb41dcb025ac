gradwire_test(core SOURCES device_test.cpp floats_test.cpp rank_groups_test.cpp CUDA_SOURCES context_test.cpp)
