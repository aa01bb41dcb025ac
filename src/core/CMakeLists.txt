gradwire_module(core
  SOURCES device.cpp dtype.cpp
  CUDA_SOURCES cuda/context.cpp cuda/event.cpp cuda/info.cpp cuda/runtime.cpp cuda/trace.cpp
  NO_CUDA_SOURCES cuda/absent.cpp cuda/info_absent.cpp
  USES Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(device.cpp PROPERTIES COMPILE_DEFINITIONS GRADWIRE_VERSION="${PROJECT_VERSION}")
