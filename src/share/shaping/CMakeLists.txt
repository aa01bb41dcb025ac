gradwire_module(shaping OPENMP
  SOURCES geometry.cpp passes.cpp stage.cpp state.cpp
  CUDA_SOURCES cuda/passes.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
# Nothing reads the floating-point flags, and without them loops that choose between values are vectorised.
set_source_files_properties(passes.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math SKIP_PRECOMPILE_HEADERS ON)
