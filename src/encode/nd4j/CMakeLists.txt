gradwire_module(nd4j OPENMP
  SOURCES codec.cpp inspect.cpp cpu/backend.cpp
  CUDA_SOURCES cuda/backend.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
