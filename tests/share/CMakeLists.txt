gradwire_ranks_test(share
  SOURCES conservation_test.cpp nd4j_policy_test.cpp nd4j_test.cpp sharer_test.cpp
  CUDA_SOURCES ../comm/stall.cu stream_test.cpp
  USES gradwire::share)
