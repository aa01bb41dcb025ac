gradwire_module(shaping OPENMP
  SOURCES geometry.cpp passes.cpp stage.cpp state.cpp
  CUDA_SOURCES cuda/passes.cu
  NO_CUDA_SOURCES cuda/absent.cpp
  USES gradwire_memory)
# Nothing reads the floating-point flags, and without them loops that choose between values are vectorised.
# GCC's jump threading would turn the choices in Subtract's loop back into branches.
set_source_files_properties(passes.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-trapping-math;$<$<CXX_COMPILER_ID:GNU>:-fno-thread-jumps>")
