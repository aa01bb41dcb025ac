# OpenBLAS by name, with its own cblas.h: the system's default BLAS may be the slow reference one.
find_library(OPENBLAS_LIBRARY openblas)
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h
  PATH_SUFFIXES openblas-pthread openblas-openmp openblas-serial openblas)
if(NOT OPENBLAS_LIBRARY OR NOT OPENBLAS_INCLUDE_DIR)
  message(FATAL_ERROR "GRADWIRE_LINALG needs OpenBLAS: sudo apt-get install libopenblas-dev")
endif()

gradwire_module(linalg
  SOURCES context.cpp elementwise.cpp gemm.cpp operand.cpp cpu/backend.cpp
  CUDA_SOURCES cuda/backend.cpp cuda/elementwise.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire::memory)
target_include_directories(gradwire_linalg SYSTEM PRIVATE "${OPENBLAS_INCLUDE_DIR}")
target_link_libraries(gradwire_linalg PRIVATE "${OPENBLAS_LIBRARY}")
if(GRADWIRE_HAS_CUDA)
  target_link_libraries(gradwire_linalg PRIVATE CUDA::cublas)
endif()
