find_package(Threads REQUIRED)
gradwire_module(core
  SOURCES device.cpp dtype.cpp
  CUDA_SOURCES cuda/event.cpp cuda/runtime.cpp cuda/trace.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES Threads::Threads)
target_compile_definitions(gradwire_core PRIVATE GRADWIRE_VERSION="${PROJECT_VERSION}")
