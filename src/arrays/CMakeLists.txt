gradwire_module(arrays
  SOURCES constant_cache.cpp convert.cpp mapping.cpp mirrored_buffer.cpp shared_buffer.cpp
          files/array_reader.cpp files/array_writer.cpp files/layout.cpp files/nd4j_header.cpp files/npy_header.cpp
          workspace/core.cpp workspace/scratch.cpp workspace/sizing.cpp workspace/thread_scopes.cpp
          workspace/workspace.cpp
  CUDA_SOURCES cuda/convert.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
