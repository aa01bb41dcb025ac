gradwire_module(memory
  SOURCES buffer.cpp constant_cache.cpp convert.cpp mapping.cpp mirrored_buffer.cpp shared_buffer.cpp view.cpp
          workspace/core.cpp workspace/scratch.cpp workspace/sizing.cpp workspace/thread_scopes.cpp
          workspace/workspace.cpp
  CUDA_SOURCES cuda/convert.cu cuda/gpu_memory.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_core)
add_subdirectory(files)
