gradwire_module(packing OPENMP
  SOURCES pass.cpp residuals.cpp
  CUDA_SOURCES cuda/pass.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
# Nothing reads errno or the floating-point flags, and without them the square roots are vectorised.
set_source_files_properties(pass.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")
