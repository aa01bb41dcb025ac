find_package(OpenMP REQUIRED COMPONENTS CXX)
gradwire_module(nd4j
  SOURCES codec.cpp inspect.cpp cpu/backend.cpp
  CUDA_SOURCES cuda/backend.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::memory)
target_link_libraries(gradwire_nd4j PRIVATE OpenMP::OpenMP_CXX)
