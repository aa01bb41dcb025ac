gradwire_module(memory
  SOURCES buffer.cpp file.cpp npy_header.cpp npy_reader.cpp npy_writer.cpp view.cpp workspace.cpp
  CUDA_SOURCES cuda/gpu_memory.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::core)
