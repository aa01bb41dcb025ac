gradwire_module(memory
  SOURCES buffer.cpp file.cpp view.cpp
  CUDA_SOURCES cuda/gpu_memory.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_core)
