gradwire_module(memory
  SOURCES buffer.cpp convert.cpp view.cpp workspace.cpp
  CUDA_SOURCES cuda/convert.cu cuda/gpu_memory.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::core)
add_subdirectory(files)
