# The libraries under linear algebra. OpenBLAS comes first, so that LAPACKE calls its LAPACK.
add_library(gradwire_blas INTERFACE)
target_include_directories(gradwire_blas SYSTEM INTERFACE "${OPENBLAS_INCLUDE_DIR}" "${LAPACKE_INCLUDE_DIR}")
target_link_libraries(gradwire_blas INTERFACE "${OPENBLAS_LIBRARY}" "${LAPACKE_LIBRARY}")
if(GRADWIRE_HAS_CUDA)
  target_link_libraries(gradwire_blas INTERFACE ${CMAKE_DL_LIBS})
endif()

gradwire_module(linalg
  SOURCES arguments.cpp elementwise.cpp engine.cpp gemm.cpp level1.cpp level2.cpp solvers.cpp
          cpu/blas.cpp cpu/kernels.cpp cpu/solver.cpp
  CUDA_SOURCES cuda/blas.cpp cuda/kernels.cu cuda/lazy_load.cpp cuda/solver.cpp
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_arrays)
target_link_libraries(gradwire_linalg PRIVATE gradwire_blas)
set_source_files_properties(cuda/lazy_load.cpp PROPERTIES
  COMPILE_DEFINITIONS GRADWIRE_TOOLKIT_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
